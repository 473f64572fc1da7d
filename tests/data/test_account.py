"""Data as people really have it: no file is dropped, and no label changed, in silence."""

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from cmt_dense import UserError, check
from cmt_dense.data.checks.images import look_alikes
from tests import label_sets
from tests.exports import write
from tests.helpers import cli, read, table_row
from tests.label_sets import Shot, messages, photograph, read_back, shots, write_set

SPLITS = {"train": shots(7), "val": shots(3, 7)}


def sizes(report):
    return {name: counts["images"] for name, counts in report.splits.items()}


def ultralytics(settings="train: images/train\nval: images/val", root="data", splits=SPLITS):
    write_set(root, splits, "yolo", "by_kind").joinpath("classes.txt").unlink()
    write(f"{root}/data.yaml", f"{settings}\nnames: [thing]")


def rewrite_lines(line):
    for file in Path("data/labels").rglob("*.txt"):
        file.write_text(line)


def edit_coco(change):
    for file in Path("data").rglob("*.json"):
        change(document := read(file))
        file.write_text(json.dumps(document))


def test_report_json_accounts_for_every_file(capsys):
    write_set("data", SPLITS)
    photograph("data/train", [Shot("forgotten.jpg")])
    for name in ("scan.dng", "clip.mp4", "old.xml", "README.txt", ".DS_Store"):
        write(f"data/{name}", "<x/>")
    assert cli("check", "data", "--out", "out") == 0
    report = read("out/report.json")
    assert (report["task"], report["classes"]) == ("detection", ["thing"])
    assert report["splits"] == {
        name: dict(images=n, objects=n) for name, n in (("train", 7), ("val", 3))
    }
    reasons = {Path(each["path"]).name: each["reason"] for each in report["unused"]}
    assert reasons.keys() == {"forgotten.jpg", "scan.dng", "clip.mp4", "old.xml"}
    assert [each["fatal"] for each in report["problems"]] == [False] * 4
    assert f"forgotten.jpg: {reasons['forgotten.jpg']}" in capsys.readouterr().out


def test_a_folder_that_cannot_be_opened_is_named(monkeypatch):
    def scandir(path, real=os.scandir):
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied")
        return real(path)

    write_set("data", SPLITS).joinpath("locked").mkdir()
    monkeypatch.setattr(os, "scandir", scandir)
    assert "locked: the folder cannot be opened (Permission denied)" in messages(check("data"))


def test_two_formats_for_the_same_images_name_each_other_and_the_flag():
    write_set("data", SPLITS)
    write_set(
        "data",
        {k: [s._replace(objects=[("b", (1, 2, 3, 4))]) for s in v] for k, v in SPLITS.items()},
        "voc",
    )
    report = check("data")
    assert (report.classes, len(report.unused)) == (["thing"], 10)
    assert "as Pascal VOC; to read that, pass format='voc'" in messages(report)
    chosen = check("data", format="voc")
    assert (chosen.classes, len(chosen.unused)) == (["b"], 2)
    with pytest.raises(UserError, match="found no such labels in data, only COCO, Pascal VOC"):
        check("data", format="csv")


def test_the_file_that_the_splits_were_made_from_is_passed_over():
    write_set("data", SPLITS)
    label_sets.coco(None, "data/everything", shots(10), ["thing"])
    report = check("data")
    assert (sizes(report), report.errors) == ({"train": 7, "val": 3}, [])
    assert [each.path.name for each in report.unused] == ["everything.json"]


def test_a_missing_image_is_not_replaced_by_its_namesake():
    write_set("data", [Shot("a.png"), Shot("may/a.png"), Shot("may/b.png")])
    Path("data/may/a.png").unlink()
    assert "lists may/a.png, which is not in" in messages(check("data"), True)


def test_cvats_brush_masks_are_objects_and_cocos_crowds_stay_crowds():
    def paint(attributes):
        def change(document):
            mask = {"size": [120, 160], "counts": [4850, 20, 14330]}
            document["annotations"][0] |= dict(iscrowd=1, segmentation=mask, attributes=attributes)

        edit_coco(change)
        found = label_sets.OBJECTS.find(Path("data"))["train"].read().annotations
        return sum(each["iscrowd"] for each in found)

    write_set("data", SPLITS, polygons=True)
    assert (paint({"occluded": False}), paint({})) == (0, 1)


def test_cvats_rotation_and_label_studios_missing_size():
    def change(document):
        document["annotations"][0]["attributes"] = {"rotation": 90.0}
        document["images"][0].update(width=None, height=None)

    write_set("data", shots(1))
    edit_coco(change)
    assert read_back("data") == {"all": {"s0.png": [("thing", (70, 20, 20, 80))]}}


def test_split_lists_in_any_case():
    photograph("data/JPEGImages", shots(12))
    label_sets.voc(None, "data/Annotations", shots(12), None)
    for name, numbers in (("Train", range(6)), ("Validation", (6, 7, 8)), ("Test", (9, 10))):
        write(f"data/ImageSets/Main/{name}.txt", "\n".join(f"S{n}" for n in numbers))
    report = check("data")
    assert sizes(report) == {"train": 6, "val": 3, "test": 2}
    assert {each.path.name for each in report.unused} == {"s11.png", "s11.xml"}


@pytest.mark.parametrize("has_settings", [True, False])
def test_darknets_lists(has_settings):
    write_set("data/obj", shots(8), "yolo").joinpath("classes.txt").rename("data/obj.names")
    for name, numbers in (("train", range(6)), ("valid", (6, 7))):
        write(f"data/{name}.txt", "".join(f"data/obj/s{n}.png\n" for n in numbers))
    if has_settings:
        write(
            "data/obj.data",
            "classes = 1\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names",
        )
    assert list(read_back("data")["val"]) == ["s6.png", "s7.png"]
    assert check("data").problems == []


def test_yolos_path_wins():
    ultralytics("path: newer\ntrain: images/train\nval: images/val")
    write_set("data/newer", {"train": shots(2), "val": shots(1, 2)}, "yolo", "by_kind")
    Path("data/newer/classes.txt").unlink()
    report = check("data")
    assert (sizes(report), len(report.unused)) == ({"train": 2, "val": 1}, 20)


@pytest.mark.parametrize("entry", ["images/valid", "/elsewhere/valid/images"])
def test_a_path_that_does_not_exist_is_an_error(entry):
    ultralytics(f"train: images/train\nval: {entry}")
    assert f"`val` names {entry}, which does not exist" in messages(check("data"), True)


def test_settings_that_only_name_the_classes_and_an_empty_val_folder():
    ultralytics("nc: 1")
    assert sizes(check("data")) == {"train": 7, "val": 3}
    ultralytics(root="other", splits={"train": shots(10)})
    Path("other/images/val").mkdir()
    assert sizes(check("other")) == {"train": 8, "val": 2}


def test_a_blank_line_among_the_names_keeps_its_number():
    write_set("data", SPLITS, "yolo", "by_kind", ["cat", "", "thing", "bird"])
    assert read_back("data")["val"]["s7.png"][0][0] == "thing"


def test_yolo_without_names_takes_them_from_the_flag():
    write_set("data", SPLITS, "yolo", "by_split", ["cat", "thing"]).joinpath("classes.txt").unlink()
    assert check("data").classes == ["0", "1"]
    assert check("data", classes=["cat", "dog", "elk"]).classes == ["cat", "dog", "elk"]
    write_set("other", SPLITS)
    assert "cannot be matched by name" in messages(check(["data", "other"]), True)
    assert check(["data", "other"], classes=["cat", "thing"]).classes == ["cat", "thing"]


def test_yolos_scores_and_keypoints():
    ultralytics()
    box = [("thing", (40, 48, 80, 24))]
    rewrite_lines("0 .5 .5 .5 .2 .87")
    assert read_back("data")["val"]["s7.png"] == box
    rewrite_lines("0 .5 .5 .5 .2 .3 .45 .7 .55")
    assert "format='yolo-pose' to read the boxes" in messages(check("data"), True)
    assert read_back("data", format="yolo-pose")["val"]["s7.png"] == box
    assert check("data", format="yolo-polygons").task == "instance"


def test_when_no_image_can_be_read_each_is_listed(capsys):
    ultralytics()
    for file in Path("data").rglob("*.png"):
        file.write_bytes(b"version https://git-lfs")
    assert cli("check", "data") == 2
    printed = capsys.readouterr()
    assert printed.out.count(": not a readable image") == 10
    assert "has 10 error(s)" in printed.err
    assert "\\n" not in printed.out


def write_masks(images, masks, levels=(0, 1), change=lambda mask: mask):
    mask = np.full((120, 160), levels[0], np.uint8)
    mask[50:70, 40:120], mask[:20, :40] = levels[-1], levels[1]
    for split, listed in SPLITS.items():
        for shot in listed:
            image, path = (
                Path("data", p.format(split=split, n=shot.stem)) for p in (images, masks)
            )
            photograph(image.parent, [Shot(image.name)])
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(change(mask)).save(path)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("image/{n}.jpg", "label/{n}.png"),
        ("Images/{split}/{n}.jpg", "MASKS/{split}/{n}.PNG"),
        ("{n}_image.png", "{n}_mask.png"),
        ("imgs/img_{n}.jpg", "gt/mask_{n}.png"),
        ("{split}/{n}.jpg", "{split}annot/{n}.png"),
        ("x/{split}/{n}.jpg", "x/{split}_labels/{n}_L.png"),
    ],
)
def test_images_and_masks_are_paired(images, masks):
    write_masks(images, masks)
    report = check("data")
    assert (report.task, sum(sizes(report).values()), report.problems) == ("semantic", 10, [])


def test_grey_levels_are_classes_where_their_number_is_given():
    write_masks("images/{split}/{n}.jpg", "masks/{split}/{n}.png", (0, 128, 255))
    assert "To read them so, pass classes=3" in messages(check("data"))
    text = check("data", classes=["a", "b", "c"]).text()
    assert [table_row(text, name)[2] for name in "abc"] == ["87.50%", "4.17%", "8.33%"]


def test_smoothed_masks_are_two_classes_or_an_error():
    def smooth(mask):
        return cv2.resize(cv2.resize(mask, (67, 50)), (160, 120))

    layout = ("images/{split}/{n}.jpg", "masks/{split}/{n}.png")
    write_masks(*layout, (0, 255), smooth)
    assert float(table_row(check("data").text(), "foreground")[2][:-1]) == pytest.approx(
        12.5, abs=0.6
    )
    write_masks(*layout, (0, 128, 255), smooth)
    assert "smoothed or resized" in messages(check("data"), True)


def test_class_folders_hold_every_kind_of_image():
    for name in ("cat", "dog"):
        photograph(f"data/{name}", [Shot(f"work_dirs_{name}.jpg"), Shot("a.avif"), Shot("b.HEIC")])
    report = check("data")
    assert (sum(sizes(report).values()), report.errors) == (6, [])


def test_every_copy_is_found_among_the_frames_of_a_fixed_camera():
    random = np.random.default_rng(0)
    scene = cv2.resize(random.integers(0, 200, (8, 8), np.uint8), (160, 120))
    frames = np.repeat(scene[None], 1500, axis=0)
    for frame, (x, y) in zip(frames, random.integers(0, 110, (1500, 2)), strict=True):
        frame[y : y + 8, x : x + 8] = 255
    copies = [cv2.resize(frame, (112, 84), interpolation=cv2.INTER_AREA) for frame in frames[::15]]
    known, asked = (
        np.stack([cv2.resize(x, (16, 16), interpolation=cv2.INTER_AREA) for x in each])
        for each in (frames, copies)
    )
    widths = [np.full(1500, 160), np.full(100, 112)]
    assert len(look_alikes(known, asked, widths)) == 100
    assert look_alikes(known, asked[:, ::-1], widths) == {}


def test_the_work_of_a_check_grows_as_the_files_do(monkeypatch):
    def entries_looked_at(count):
        root, looks = write_set(f"{count}", shots(count), "yolo", "by_kind"), []
        for label in sorted(root.rglob("s*.txt"))[::3]:
            label.unlink()
        shutil.copytree(root / "images", root / "spare")

        def counting(function, entries):
            return lambda *args, **options: looks.append(entries) or function(*args, **options)

        with monkeypatch.context() as patch:
            for name, entries in (("stat", 1), ("scandir", count), ("listdir", count)):
                patch.setattr(os, name, counting(getattr(os, name), entries))
            check(root)
        return sum(looks)

    assert entries_looked_at(120) < 4.5 * entries_looked_at(30)


def test_settings_left_from_before_a_conversion_do_not_stop_it():
    write_set("data", SPLITS)
    write("data/data.yaml", "train: train\nval: gone\nnames: [thing]")
    report = check("data")
    assert (sizes(report), report.errors) == ({"train": 7, "val": 3}, [])
    assert "`val` names gone, which does not exist" in messages(report)


def test_yolos_labels_belong_to_the_only_folder_of_images_beside_them():
    photograph("data/photos", shots(5))
    label_sets.yolo(None, "data/labels", shots(5), ["thing"])
    assert sizes(check("data")) == {"train": 4, "val": 1}
    Path("data/photos").rename("data/images")
    photograph("data/previews", shots(5))
    assert [each.path.parent.name for each in check("data").unused] == ["previews"] * 5
