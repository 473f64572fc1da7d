import json
from pathlib import Path

import numpy as np
import pytest
from mmengine.registry import DefaultScope
from pycocotools import mask as rle

from cmt_dense import UserError
from cmt_dense.data.discovery import OBJECTS
from cmt_dense.data.mm.objects import CocoDataset
from tests.evaluation.test_coco_metric import score
from tests.helpers import edited_copy, read_coco


def document():
    return {
        "images": [{"id": 0, "file_name": "a.jpg", "width": 40, "height": 30}],
        "categories": [{"id": 7, "name": "żubr"}, {"id": 0, "name": "elk"}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": 7, "bbox": [1, 2, 10, 5]}],
    }


RLE = {"size": [30, 40]}


def repeat_box(contents, box):
    contents["annotations"] = [contents["annotations"][0] | {"bbox": box}] * 10


def read(contents, encoding="utf-8", **options):
    Path("labels.json").write_text(json.dumps(contents, ensure_ascii=False), encoding=encoding)
    return read_coco(Path("labels.json"), **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_minimal_file_gets_its_defaults(encoding):
    coco = read(document(), encoding)
    assert list(coco.category_ids.items()) == [("elk", 0), ("żubr", 7)]
    (annotation,) = coco.annotations
    assert (annotation["id"], annotation["area"], annotation["iscrowd"]) == (1, 50, 0)


def test_unusable_annotations_are_skipped_and_listed():
    contents = document()
    good = contents["annotations"][0] | {"segmentation": [[1, 2, 11, 2, 11, 7], [1, 2]]}
    faults = [{"bbox": [5, 5, 0, 3]}, {"bbox": [40, 5, 3, 3]}, {"segmentation": [[1, 2, 3, 4]]}]
    contents["annotations"] = [good, *(good | fault for fault in faults)]
    assert len(read(contents).annotations) == 2
    coco = read(contents, masks=True)
    outlined, boxed = (each["segmentation"] for each in coco.annotations)
    assert (outlined, boxed) == ([[1, 2, 11, 2, 11, 7]], [[1, 2, 11, 2, 11, 7, 1, 7]])
    assert len(coco.problems) == 5  # two bad polygons, and the three objects
    assert all("a.jpg" in problem.message for problem in coco.problems)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.pop("images"), "no list of 'images'"),
        (lambda d: d.pop("categories"), "no annotation has a category"),
        (lambda d: d["images"].append(d["images"][0]), "the same id"),
        (lambda d: d["images"][0].pop("width"), "no width and height for a.jpg"),
        (lambda d: d["annotations"][0].update(image_id=4), "image_id 4, which no image has"),
        (lambda d: d["annotations"][0].update(category_id=3), "category_id 3, which no category"),
        (lambda d: d["annotations"][0].update(bbox=[1, 2, 3]), "not the four numbers"),
        (lambda d: d["annotations"][0].update(bbox=[1, 2, 3, None]), "None, which is not a number"),
        (lambda d: d["annotations"][0].update(segmentation=[[1e12] * 6]), "reaches 1e.12"),
        (lambda d: d["annotations"][0].update(segmentation={"size": [9, 9]}), "RLE mask of size"),
        (lambda d: d["annotations"][0].update(segmentation=RLE | {"counts": [9]}), "damaged"),
        (lambda d: d["annotations"][0].update(segmentation=RLE | {"counts": "b'1'"}), "damaged"),
        (lambda d: d["categories"][0].update(id=0), "both have id 0"),
        (lambda d: repeat_box(d, [0.1, 0.2, 0.5, 0.5]), "fractions of the image"),
        (lambda d: repeat_box(d, [20, 15, 35, 25]), r"\[left, top, right, bottom\]"),
    ],
)
def test_a_broken_file_is_named_with_its_cause(edit, message):
    contents = document()
    edit(contents)
    with pytest.raises(UserError, match=f"labels.json: .*{message}"):
        read(contents)


def test_masks_are_asked_of_a_file_of_boxes():
    with pytest.raises(UserError, match="has boxes but no masks"):
        read(document(), masks=True)


def test_invalid_json_is_located():
    Path("labels.json").write_text('{"images": [\n')
    with pytest.raises(UserError, match=r"labels\.json: not readable as JSON .*line 2"):
        read_coco(Path("labels.json"))


@pytest.mark.parametrize(
    ("annotations", "images"),
    [
        ("instances_val2017.json", "val2017"),
        ("instances_val.json", "images/val"),
        ("val.json", "val"),
    ],
)
def test_layouts(tmp_path, annotations, images):
    file, folder = tmp_path / "annotations" / annotations, tmp_path / images
    file.parent.mkdir()
    file.write_text(json.dumps(document()))
    folder.mkdir(parents=True)
    found = OBJECTS.find(Path())
    assert {name: (each.path, each.images) for name, each in found.items()} == {
        "val": (file, folder)
    }


def dataset(folder, classes, **options):
    return CocoDataset(
        ann_file=str(folder / "annotations/val.json"),
        data_prefix=dict(img=str(folder / "val")),
        metainfo=dict(classes=classes),
        **options,
    )


def test_labels_follow_the_models_class_order(shapes):
    def names(classes):
        data = dataset(shapes, classes)
        images = map(data.get_data_info, range(len(data)))
        return [classes[o["bbox_label"]] for image in images for o in image["instances"]]

    source = json.loads((shapes / "annotations/val.json").read_text())
    expected = [source["categories"][a["category_id"] - 1]["name"] for a in source["annotations"]]
    assert names(("triangle", "unseen", "circle", "star")) == expected


def test_foreign_classes_never_give_an_empty_data_set(shapes):
    with pytest.raises(UserError, match=r"none of its.*--data"):
        dataset(shapes, ("person", "car"))


def test_a_missing_image_is_named(shapes):
    copy = edited_copy(shapes, "copy", lambda d: d["images"][1].update(file_name="gone.png"))
    with pytest.raises(UserError, match=r"1 of its images are not in .*gone\.png"):
        dataset(copy, ("circle",))


def test_loose_spellings_give_the_clean_result():
    contents = document()
    contents["images"][0].update(width="40", height=30.0)
    contents["annotations"][0].update(
        image_id="0", category_id=7.0, bbox=["1", "2", "10", "5"], area=0, iscrowd="0"
    )
    assert read(contents) == read(document())


def test_a_flat_polygon_gives_its_box_and_area():
    contents = document()
    contents["annotations"][0].update(bbox=[], segmentation=[1, 2, 11, 2, 11, 7])
    (annotation,) = read(contents, masks=True).annotations
    assert (annotation["bbox"], annotation["area"]) == ([1, 2, 10, 5], 25)


def test_polygons_and_both_kinds_of_rle_give_the_same_masks(shapes):
    def mix(contents):
        for position, annotation in enumerate(contents["annotations"]):
            mask = rle.merge(rle.frPyObjects(annotation["segmentation"], 64, 64))
            edges = np.flatnonzero(np.diff(rle.decode(mask).ravel("F"), prepend=0, append=2))
            counts = (mask["counts"].decode(), np.diff(edges, prepend=0).tolist())
            if position % 3 < 2:
                annotation["segmentation"] = {"size": [64, 64], "counts": counts[position % 3]}

    def masks(folder):
        pipeline = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations", with_mask=True)]
        with DefaultScope.overwrite_default_scope("mmdet"):
            data = dataset(folder, ("circle", "star", "triangle"), pipeline=pipeline)
        return np.concatenate([data[n]["gt_masks"].masks for n in range(len(data))])

    mixed = edited_copy(shapes, "mixed", mix)
    assert np.array_equal(masks(mixed), masks(shapes))
    truth = read_coco(shapes / "annotations/val.json").annotations
    figures = score(mixed / "annotations/val.json", truth, kind="segm")
    assert figures["coco/segm_mAP"] == pytest.approx(1)


def test_the_log_counts_flaws_in_one_warning_and_says_what_becomes_of_empty_images(shapes, mm_log):
    def spoil(contents):
        first = contents["annotations"][0]
        boxes = [[5, 5, 0, 3]] * 5 + [[90, 5, 3, 3], [60, 5, 9, 9]]
        contents["annotations"] = [first | {"bbox": box} for box in boxes]

    data, drop = edited_copy(shapes, "copy", spoil), dict(filter_cfg=dict(filter_empty_gt=True))
    assert len(dataset(data, ("circle", "star", "triangle"), **drop)) == 1
    warning, summary = mm_log
    assert all(part in warning for part in ("skipped (5)", "2 more", "clipped (1)", "0001.png"))
    assert "using 1 of 3 images" in summary
    assert "drops those without objects" in summary
    assert len(dataset(data, ("circle", "star", "triangle"), test_mode=True, **drop)) == 3
    assert "with the 2 that have no objects" in mm_log[-1]


def test_names_that_look_the_same_are_one_class(shapes):
    def retype(contents):
        contents["categories"][0]["name"] = " cafe\u0301\u00a0cup"

    copy = edited_copy(shapes, "copy", retype)
    assert read_coco(copy / "annotations/val.json").labelled_classes()[0] == "caf\u00e9 cup"
    for stored in ("caf\u00e9 cup", " cafe\u0301\u00a0cup"):
        assert dataset(copy, (stored, "star")).cat_ids == [1, 2]
