"""`predict --format`: label sets, tables, and the order in which to label."""

import shutil
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import cmt_dense
from cmt_dense.data.discovery import OBJECTS
from cmt_dense.data.writers import polygons
from cmt_dense.media.video import Moment, VideoWriter
from cmt_dense.structures import Patch
from cmt_dense.viz.tables import write_csv
from tests.helpers import cli, contents, read, rows_of


def labels_in(folder):
    """By image: each object's class, box and whether it has a mask."""
    split = OBJECTS.find(Path(folder))["train"].read()
    names = {number: name for name, number in split.category_ids.items()}
    return {
        Path(image["file_name"]).name: [
            (names[each["category_id"]], each["bbox"], bool(each.get("segmentation")))
            for each in split.annotations
            if each["image_id"] == image["id"]
        ]
        for image in split.images
    }


@pytest.mark.parametrize("learned", ["detection", "instance"], indirect=True)
def test_each_format_reads_back_as_the_sure_objects(learned):
    run, _, images = learned
    predictor = cmt_dense.Predictor(run)
    sure = {each.name: each.prediction.confident() for each in predictor.predict(images)}
    assert sum(map(len, sure.values())) > 2
    for form in ("coco", "yolo", "voc", "labelme", "labelstudio"):
        predictor.save(images, out=form, format=form)
        report, found = cmt_dense.check(form), labels_in(form)
        assert (report.unused, report.errors, found.keys()) == ([], [], sure.keys()), form
        has_masks = predictor.task == "instance" and form != "voc"
        for name, objects in found.items():
            assert [(x[0], x[2]) for x in objects] == [(n, has_masks) for n in sure[name].names]
            if not has_masks:
                boxes = np.reshape([x[1] for x in objects], (-1, 2, 2)).cumsum(axis=1)
                np.testing.assert_allclose(boxes.reshape(-1, 4), sure[name].boxes, atol=0.02)
        assert {row["file_name"] for row in rows_of(f"{form}/to_label.csv")} == sure.keys()


@pytest.mark.parametrize("learned", ["semantic"], indirect=True)
def test_a_segmenter_writes_masks_polygons_and_shares(learned):
    run, _, images = learned
    predictor, first = cmt_dense.Predictor(run), min(images.iterdir())
    labels = predictor(first).labels
    for form in ("masks", "labelme", "csv"):
        predictor.save(images, out=form, format=form)
    assert np.array_equal(Image.open(f"masks/masks/train/{first.stem}.png"), labels)
    assert cmt_dense.check("masks").classes == list(predictor.classes)
    assert cmt_dense.check("labelme").task == "instance"
    shares = [float(rows_of("csv/shares.csv")[0][name]) for name in predictor.classes]
    assert shares == pytest.approx([(labels == n).mean() for n in range(len(shares))], abs=1e-5)


@pytest.mark.parametrize("learned", ["detection"], indirect=True)
def test_a_video_gives_counts_for_each_frame_and_frames_to_label(learned):
    run, _, images = learned
    writer = VideoWriter(Path("=clip.mp4").absolute())
    for number, file in enumerate(sorted(images.iterdir())[:3]):
        writer.write(Image.open(file).convert("RGB"), Moment(number / 2, 0.5))
    writer.close()
    assert cli("predict", run, "=clip.mp4", "--format", "csv", "--threshold", 0.2) == 0
    objects, counts = (rows_of(f"predictions/{name}.csv") for name in ("objects", "counts"))
    assert len(objects) == sum(x["score"] >= 0.2 for x in read("predictions/predictions.json")) > 0
    assert [(x["file_name"], x["seconds"]) for x in counts] == [
        ("'=clip.mp4", s) for s in ("0.0", "0.5", "1.0")
    ]
    classes = [each["name"] for each in read("predictions/index.json")["categories"]]
    counted = Counter({(row["frame"], name): int(row[name]) for row in counts for name in classes})
    assert +counted == Counter((row["frame"], row["class"]) for row in objects)
    doubts = [each["uncertainty"] for each in read("predictions/index.json")["to_label"]]
    assert doubts == sorted(doubts, reverse=True) != []
    assert cli("predict", run, "=clip.mp4", "--format", "coco", "--out", "set") == 0
    assert len(labels_in("set")) == 3


def test_labelled_images_are_not_ranked(detector, shapes):
    Path("new").mkdir()
    Image.new("RGB", (64, 64)).save("new/a.png")
    summary = cmt_dense.Predictor(detector).save(shapes / "val", "new", out="out")
    assert [row["file_name"] for row in summary.to_label] == ["a.png"]


def test_namesakes_keep_their_folders_in_their_names(detector, shapes):
    for folder, name in (("day", "0001.png"), ("night", "0002.png")):
        Path("photos", folder).mkdir(parents=True)
        shutil.copy(shapes / "val" / name, f"photos/{folder}/a.png")
    summary = cmt_dense.Predictor(detector).save("photos", out="out", format="coco")
    ranked = {row["file_name"] for row in summary.to_label}
    assert labels_in("out").keys() == ranked == {"day_a.png", "night_a.png"}


def test_corrected_labels_are_never_replaced_and_wrong_formats_are_refused(
    detector, classifier, shapes, capsys
):
    shutil.copytree(shapes / "val", "photos")
    Path("photos/broken.jpg").write_text("")
    words = ("photos", "--out", "out", "--format")
    for model, form, cause in ((detector, "masks", "no masks"), (classifier, "coco", "classifier")):
        assert cli("predict", model, *words, form) == 2
        assert (cause in capsys.readouterr().err, Path("out").exists()) == (True, False)
    assert cli("predict", detector, *words, "voc") == 2  # for the broken one
    assert len(labels_in("out")) == 3
    before = contents("out")
    assert cli("predict", detector, *words, "voc") == 2
    assert ("is there already" in capsys.readouterr().err, contents("out")) == (True, before)


def test_polygons_have_few_points_and_keep_parts_and_holes():
    mask = np.zeros((120, 200), np.uint8)
    for centre, radius, value in (((60, 60), 50, 1), ((60, 60), 20, 0), ((160, 60), 25, 1)):
        cv2.circle(mask, centre, radius, value, -1)
    found = polygons(Patch.of(mask))
    drawn = Patch.from_coco(found, (200, 120)).within((0, 0, 200, 120))
    assert len(found) == 2
    assert sum(map(len, found)) / 2 < 70
    assert (drawn & (mask > 0)).sum() / (drawn | (mask > 0)).sum() > 0.94


def test_names_stay_text_in_a_spreadsheet():
    names = ["=1+1", "@a", " -b", "007", "1-2", "7", '猫, "x"\n']
    write_csv(Path("a.csv"), ["n", "name"], [[-1, name] for name in names])
    expected = [*(f"'{name}" for name in names[:5]), *names[5:]]
    assert rows_of("a.csv") == [{"n": "-1", "name": name} for name in expected]


@pytest.mark.parametrize("learned", ["instance"], indirect=True)
def test_detections_convert_to_supervisions(learned):
    pytest.importorskip("supervision")
    found = cmt_dense.Predictor(learned[0])(min(learned[2].iterdir()))
    theirs, sure = found.to_supervision(0.1), found.confident(0.1)
    assert list(theirs["class_name"]) == sure.names != []
    assert np.array_equal(theirs.mask[0], sure.mask(0))
    np.testing.assert_allclose(theirs.xyxy, sure.boxes, rtol=1e-6)
    assert len(found.to_supervision(1)) == 0
