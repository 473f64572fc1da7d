import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.helpers import cli, contents, edited_copy, metrics_of, read


def write_video(path, image, frames):
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 10, image.shape[1::-1])
    for number in range(frames):
        video.write(np.roll(image, 3 * number, axis=1))
    video.release()


@pytest.mark.parametrize(
    ("run", "kinds"), [("detector", ["bbox"]), ("instance_segmenter", ["bbox", "segm"])]
)
def test_the_results_file_scores_as_test_does(run, kinds, shapes, request):
    run = request.getfixturevalue(run)
    assert cli("predict", run, shapes / "val", "--out", "first", "--no-pictures") == 0

    # A third of its own detections become the labels, under other ids, so that AP is far from 0.
    def relabel(document):
        document["annotations"] = []
        for number, row in enumerate(read("first/predictions.json")[::3], 1):
            label = dict(id=number, iscrowd=0, area=np.prod(row["bbox"][2:]), bbox=row["bbox"])
            label.update(image_id=50 - row["image_id"], category_id=70 - row["category_id"])
            mask = {"segmentation": row["segmentation"]} if "segm" in kinds else {}
            if min(row["bbox"][2:]) > 1 and (not mask or rle.area(row["segmentation"])):
                document["annotations"].append(label | mask)
        for rows, last in ((document["images"], 50), (document["categories"], 70)):
            for row in rows:
                row["id"] = last - row["id"]
        document["info"] = {}

    data = edited_copy(shapes, "data", relabel, ["val"])
    assert cli("test", run, "--data", data, "--work-dir", "tested") == 0
    assert cli("predict", run, data / "val", "--data", data, "--out", "out") == 0
    truth = COCO(data / "annotations/val.json")
    for row in read("out/predictions.json"):
        assert row["file_name"] == truth.imgs[row["image_id"]]["file_name"]
    for kind in kinds:
        scoring = COCOeval(truth, truth.loadRes("out/predictions.json"), kind)
        scoring.evaluate(), scoring.accumulate(), scoring.summarize()
        assert 0.05 < scoring.stats[0] < 0.99
        assert scoring.stats[0] == pytest.approx(metrics_of("tested")[f"coco/{kind}_mAP"], abs=1e-3)
    assert len(list(Path("out/pictures").glob("*.jpg"))) == 3


def test_index_pngs_score_as_test_does(segmenter, masks):
    assert cli("predict", segmenter, masks / "images/val", "--out", "out") == 0
    names = sorted(path.name for path in (masks / "masks/val").iterdir())
    truth, found = (
        np.stack([Image.open(folder / name) for name in names])
        for folder in (masks / "masks/val", Path("out/masks"))
    )
    ious = [
        ((truth == n) & (found == n)).sum() / ((truth == n) | (found == n)).sum() for n in range(4)
    ]
    assert len(np.unique(found)) > 1
    assert 100 * np.mean(ious) == pytest.approx(metrics_of(segmenter)["mIoU"], abs=0.02)


@pytest.mark.parametrize("learned", ["classification"], indirect=True)
def test_a_classifiers_rows_score_as_test_does(learned):
    run, data, _ = learned
    assert cli("test", run) == cli("predict", run, data / "val", "--out", "out") == 0
    rows = read("out/predictions.json")
    right = [row["file_name"].startswith(f"{row['name']}/") for row in rows]
    assert len(rows) == len(list(data.glob("val/*/*")))
    assert (
        0
        < 100 * np.mean(right)
        == pytest.approx(metrics_of(run / "test")["accuracy/top1"], abs=0.01)
    )


def test_pictures_use_the_threshold_that_did_best_on_validation(detector, shapes, capsys):
    run, image = shutil.copytree(detector, "run"), shapes / "val/0001.png"
    assert "coco/bbox_threshold" in metrics_of(run)
    pictures = []
    for threshold in (0.0, 0.99):
        Path(run, "metrics.json").write_text(json.dumps({"coco/bbox_threshold": threshold}))
        assert cli("predict", run, image, "--out", "out") == 0
        assert f"scores from {threshold:.2f}, which had the best F1" in capsys.readouterr().out
        assert len(read("out/predictions.json")) == 20
        pictures.append(Path("out/pictures/0001.jpg").read_bytes())
    assert cli("predict", run, image, "--out", "out", "--threshold", 0) == 0
    assert Path("out/pictures/0001.jpg").read_bytes() == pictures[0] != pictures[1]


def test_an_unreadable_image_is_reported_and_names_stay_apart(segmenter, shapes, capsys):
    for name in ("a/x.png", "b/x.png", "b/x.jpg", "b/X.PNG"):
        Path(name).parent.mkdir(exist_ok=True)
        Image.open(shapes / "val/0001.png").save(name)
    Path("a/broken.jpg").write_bytes(Path("b/x.jpg").read_bytes()[:700])
    Path("a/empty.mp4").touch()
    before = contents("a") | contents("b")
    assert cli("predict", segmenter, "a", "b", "a/x.png", "--out", "out") == 2
    printed = capsys.readouterr().err
    assert "broken.jpg" in printed
    assert "empty.mp4: not a readable video" in printed
    index = read("out/index.json")
    assert len(index["errors"]) == 2
    for kind in ("mask", "picture"):
        assert len({row[kind].lower() for row in index["images"]}) == 4
        assert all(Path("out", row[kind]).is_file() for row in index["images"])
    assert contents("a") | contents("b") == before


def test_a_video_gives_a_video_and_rows_for_each_frame(detector, shapes):
    write_video("clip.avi", cv2.imread(str(shapes / "val/0001.png")), 3)
    assert cli("predict", detector, "clip.avi", "--out", "out") == 0
    assert {(r["image_id"], r["frame"]) for r in read("out/predictions.json")} == {
        (1, 0),
        (2, 1),
        (3, 2),
    }
    video = cv2.VideoCapture("out/pictures/clip.mp4")
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (3, 10)


def test_a_data_sets_own_masks_are_never_overwritten(segmenter, masks, capsys):
    data = shutil.copytree(masks, Path("data"))
    before = contents(data)
    assert cli("predict", segmenter, data / "images/val", "--out", data) == 2
    assert "is there already" in capsys.readouterr().err
    assert contents(data) == before


@pytest.mark.parametrize(
    ("run", "flags"),
    [
        *((run, ()) for run in ("detector", "instance_segmenter", "segmenter", "classifier")),
        *((run, ("--tile", "--scale", 0.2)) for run in ("instance_segmenter", "segmenter")),
    ],
)
def test_a_very_thin_image_gets_a_result(run, flags, request):
    Path("photos").mkdir()
    for name, size in (("a", (900, 1)), ("b", (1, 700)), ("c", (64, 64))):
        Image.new("RGB", size, (230, 200, 60)).save(f"photos/{name}.png")
    assert cli("predict", request.getfixturevalue(run), "photos", "--out", "out", *flags) == 0
    assert [row["width"] for row in read("out/index.json")["images"]] == [900, 1, 64]


def test_a_second_run_does_not_read_the_pictures_of_the_first(detector, shapes):
    shutil.copytree(shapes / "val", "photos")
    for _ in range(2):
        assert cli("predict", detector, "photos", "--out", "photos/out") == 0
        assert len(read("photos/out/index.json")["images"]) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["missing.png"], "missing.png: no such file"),
        (["--tile", 8], "--tile: must be 32 pixels or more"),
        (["--tile", "--overlap", 0.9], "--overlap 0.9"),
        (["--tile", "--scale", 0.001], "--scale 0.001"),
        (["--out", "run.txt/out"], "run.txt/out"),
        (["--scale", 2], "needs --tile"),
        (["--threshold", 30], "from 0 to 1"),
        (["--device", "abacus"], "--device abacus"),
    ],
)
def test_mistakes_are_named(detector, shapes, flags, message, capsys):
    Path("run.txt").touch()
    assert cli("predict", detector, shapes / "val", *flags) == 2
    assert message in capsys.readouterr().err
    assert not Path("predictions").exists()
