import json
from pathlib import Path

import pytest

from cmt_dense import UserError
from cmt_dense.data.coco_dataset import CocoDataset
from cmt_dense.data.coco_file import read_coco
from cmt_dense.data.layout import Split, find_split
from tests.helpers import edited_copy


def document():
    return {
        "images": [{"id": 0, "file_name": "a.jpg", "width": 40, "height": 30}],
        "categories": [{"id": 7, "name": "żubr"}, {"id": 0, "name": "elk"}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": 7, "bbox": [1, 2, 10, 5]}],
    }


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
    assert [a["segmentation"] for a in coco.annotations] == [[[1, 2, 11, 2, 11, 7]]]
    assert len(coco.skipped) == 3
    assert all("a.jpg" in line for line in coco.skipped)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.pop("images"), "no list of 'images'"),
        (lambda d: d.pop("categories"), "no annotation has a category"),
        (lambda d: d["images"].append(d["images"][0]), "the same id"),
        (lambda d: d["images"][0].pop("width"), r"images\[0\] has no 'width'"),
        (lambda d: d["annotations"][0].update(image_id=4), "image_id 4, which no image has"),
        (lambda d: d["annotations"][0].update(category_id=3), "category_id 3, which no category"),
        (lambda d: d["annotations"][0].update(bbox=[1, 2, 3]), "not the four numbers"),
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
    expected = Split(tmp_path / "annotations" / annotations, tmp_path / images)
    expected.annotations.parent.mkdir()
    expected.annotations.write_text(json.dumps(document()))
    expected.images.mkdir(parents=True)
    assert find_split(Path(), "val") == expected
    with pytest.raises(UserError, match="found no train split"):
        find_split(Path(), "train")


def dataset(folder, classes):
    return CocoDataset(
        ann_file=str(folder / "annotations/val.json"),
        data_prefix=dict(img=str(folder / "val")),
        metainfo=dict(classes=classes),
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
