"""Every tool's export of the same labels gives the model the same objects."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from mmdet.registry import DATASETS
from mmengine.registry import DefaultScope
from PIL import Image

from cmt_dense import UserError, check
from cmt_dense.data.discovery import OBJECTS
from cmt_dense.evaluation.coco_metric import CocoMetric
from cmt_dense.tasks.setup import load_config
from tests import exports
from tests.evaluation.test_coco_metric import feed
from tests.helpers import SHARED_DATA, contents, needs_real_data, point_at, quick_train, tiny_config

PHASES = {"train": "train", "val": "val"}


@pytest.fixture(scope="module")
def recipe():
    return load_config("retinanet_cmt_ti_small")


def seen(recipe, data):
    """By phase and pixels: each image's named boxes, as the config's data set gives them."""
    point_at(recipe, data, PHASES)
    found = {}
    for phase in PHASES:
        with DefaultScope.overwrite_default_scope("mmdet"):
            dataset = DATASETS.build(recipe[f"{phase}_dataloader"].dataset)
        for image in map(dataset.get_data_info, range(len(dataset))):
            names = [dataset.metainfo["classes"][o["bbox_label"]] for o in image["instances"]]
            boxes = np.array([o["bbox"] for o in image["instances"]])
            found[phase, Path(image["img_path"]).read_bytes()] = names, boxes
    return found


def truth_as_predictions(settings, classes, kind="bbox"):
    options = {key: settings[key] for key in ("ann_file", "subset") if key in settings}
    metric = CocoMetric(metric=kind, **options)
    return feed(metric, metric.truth.annotations, classes)[f"coco/{kind}_mAP"]


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, (names, boxes) in found.items():
        assert names == expected[key][0]
        np.testing.assert_allclose(boxes, expected[key][1], atol=0.02)


@pytest.mark.parametrize("export", exports.WITH_SPLITS)
def test_an_export_with_splits(export, shapes, recipe):
    export(shapes, data := Path("my train data é"))
    before = contents(data)
    assert_same(seen(recipe, data), seen(recipe, shapes))
    report = check(data)
    masks = [each.path for each in report.unused]
    assert masks == sorted(data.resolve().glob("**/SegmentationClass/*"))
    (only,) = report.problems[: 1 if masks else None]
    assert only.kind.startswith("Classes with no object in val")
    assert only.message.endswith(": triangle")
    assert contents(data) == before


@pytest.mark.parametrize("export", exports.WITHOUT_SPLITS)
def test_an_export_without_splits_is_split_alike_in_every_format(export, shapes, recipe):
    exports.whole_coco(shapes, Path("coco"))
    export(shapes, Path("unzipped/export"))
    expected, found = seen(recipe, Path("coco")), seen(recipe, Path("unzipped"))
    assert_same(found, expected)
    assert sorted(phase for phase, _ in found) == ["train"] * 6 + ["val"] * 2
    assert len({pixels for _, pixels in found}) == 8
    assert truth_as_predictions(recipe.val_evaluator, exports.class_names(shapes)) == 1


def test_yolo_polygons_become_masks(shapes):
    exports.ultralytics_polygons(shapes, Path("data"))
    found, expected = (OBJECTS.find(d)["val"].read(masks=True) for d in (Path("data"), shapes))
    for ours, theirs in zip(found.annotations, expected.annotations, strict=True):
        np.testing.assert_allclose(ours["segmentation"], theirs["segmentation"], atol=1e-3)
        assert ours["area"] == pytest.approx(theirs["area"], rel=0.01)


def test_yolo_names_stay_text_and_an_image_without_a_file_is_background(shapes):
    exports.ultralytics(shapes, Path("data"))
    Path("data/data.yaml").write_text("train: images/train\nval: images/val\nnames: [no, 007, 1e3]")
    Path("data/labels/val/0001.txt").rename("data/labels/val/stray.txt")
    coco = OBJECTS.find(Path("data"))["val"].read()
    assert list(coco.category_ids) == ["no", "007", "1e3"]
    assert (len(coco.images), {a["image_id"] for a in coco.annotations}) == (3, {2, 3})
    assert [each.path.name for each in check("data").unused] == ["stray.txt"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("3 .5 .5 .1 .1", "has class 3, which is not among the 3 names"),
        ("circle .5 .5 .1 .1", "has the value 'circle'"),
        ("0 0,5 0,5 0,1 0,1", "has the value '0,5'"),
        ("0 32 32 10 10", "holds 32, but YOLO's values are fractions"),
        ("0 .5 .5 .1 .1 9", "has 5 numbers"),
        ("0 .5 .5 .1 nan", "has the value 'nan'"),
    ],
)
def test_a_bad_yolo_line_is_named(line, message, shapes):
    exports.ultralytics(shapes, Path("data"))
    Path("data/labels/val/0002.txt").write_bytes(f"\ufeff0\t.5 .5 .1 .1 \r\n\r\n{line}".encode())
    with pytest.raises(UserError, match=f"val/0002.txt: line 3 {message}"):
        OBJECTS.find(Path("data"))["val"].read()


VOC = """<annotation><filename>stale.jpg</filename><size><width>0</width><height>0</height></size>
<object><name> R&amp;D </name><difficult>1</difficult>
<part><name>head</name><bndbox><xmin>0</xmin><ymin>0</ymin><xmax>1</xmax><ymax>1</ymax></bndbox></part>
<bndbox><xmin>12.5</xmin><ymin>2</ymin><xmax>3</xmax><ymax>9</ymax></bndbox></object></annotation>"""


def test_voc_as_tools_write_it():
    exports.write("data/a.xml", VOC)
    for name in ("a.JPG", "unlabelled.jpg"):
        Image.new("RGB", (40, 30)).save(Path("data", name))
    coco = OBJECTS.find(Path("data"))["all"].read()
    assert coco.images == [{"id": 1, "file_name": "a.JPG", "width": 40, "height": 30}]
    assert coco.category_ids == {"R&D": 1}
    assert [(a["bbox"], a["iscrowd"]) for a in coco.annotations] == [([3, 2, 9.5, 7], 1)]
    assert [each.path.name for each in check("data").unused] == ["unlabelled.jpg"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VOC[:-9], "not readable as XML"),
        (VOC.replace("12.5", "12,5"), "object 1 has the <bndbox> .'12,5'"),
        ("", "not readable as XML"),
    ],
)
def test_a_bad_voc_file_is_named(text, message):
    exports.write("data/a.xml", text)
    Image.new("RGB", (40, 30)).save("data/a.jpg")
    with pytest.raises(UserError, match=f"a.xml: {message}"):
        OBJECTS.find(Path("data"))["all"].read()


def test_two_exports_in_one_folder_are_ambiguous_until_one_is_named(shapes):
    exports.whole_coco(shapes, Path("data"))
    shutil.copy("data/result.json", "data/result (1).json")
    with pytest.raises(UserError, match=r"could be its labels.*--data FILE.json"):
        OBJECTS.find(Path("data"))
    assert len(OBJECTS.find(Path("data/result.json"))["all"].read().images) == 8


def test_a_lost_image_is_not_taken_from_another_split(shapes):
    exports.roboflow_coco(shapes, Path("data"))
    Path("data/valid/0002.png").unlink()
    (problem,) = (each for each in check(Path("data")).problems if each.fatal)
    assert problem.message.endswith(f"lists 0002.png, which is not in {Path.cwd()}/data/valid")


def real_export(name):
    """A copy, with its lists cut down to the images that came with it."""
    folder = shutil.copytree(SHARED_DATA / "exports" / name, Path(name))
    path, present = next(folder.glob("*.json")), {image.name for image in folder.rglob("*.jpg")}
    document = json.loads(path.read_bytes())
    images = [i for i in document["images"] if i["file_name"].split("\\")[-1] in present]
    ids = {image["id"] for image in images}
    annotations = [each for each in document["annotations"] if each["image_id"] in ids]
    path.write_text(json.dumps(document | dict(images=images, annotations=annotations)))
    return folder


@needs_real_data
@pytest.mark.parametrize(
    ("name", "kinds", "count"),
    [
        ("roboflow_boxes", ["bbox"], 376),
        ("roboflow_polygons", ["bbox", "segm"], 2842),
        ("cvat_boxes", ["bbox"], 273),
        ("labelstudio_windows", ["bbox", "segm"], 427),
    ],
)
def test_a_real_export_keeps_every_object_and_trains(name, kinds, count, tmp_path):
    whole = OBJECTS.find(SHARED_DATA / "exports" / name)["all"]
    assert len(whole.read().annotations) == count
    for kind in kinds:
        settings = {"ann_file": str(whole.path)}
        assert truth_as_predictions(settings, list(whole.read().category_ids), kind) == 1
    assert quick_train(tiny_config(tmp_path), real_export(name), "run") == 0


@needs_real_data
def test_what_is_particular_to_the_real_exports(capsys):
    def read(name):
        return OBJECTS.find(SHARED_DATA / "exports" / name)["all"].read()

    assert read("labelstudio_windows").labelled_classes()[0] == "Chair"
    assert "facade" in read("roboflow_polygons").labelled_classes()
    assert quick_train("mask_rcnn_cmt_ti_small", real_export("roboflow_boxes"), "run") == 2
    assert "_annotations.coco.json: has boxes but no masks" in capsys.readouterr().err
    for name in ("via_string_ids", "makesense_no_categories"):
        assert quick_train("retinanet_cmt_ti_small", SHARED_DATA / "exports" / name, "run") == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert line.endswith("no annotation has a category")
