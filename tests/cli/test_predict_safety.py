"""`predict` replaces no file of the user's, and a stopped one goes on to the same result."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import cv2
import pytest
from PIL import Image

from cmt_dense import Predictor
from cmt_dense.files import MANIFEST, locked
from tests.cli.test_predict import write_video
from tests.helpers import cli, contents, read
from tests.mishaps import finish, start


def files_in(folder):
    return {str(path.relative_to(folder)): data for path, data in contents(folder).items()}


def write_inputs(shapes, folder, copies=1, frames=4):
    Path(folder).mkdir(parents=True)
    for copy in range(copies):
        for path in (shapes / "val").iterdir():
            shutil.copy(path, Path(folder, f"{'az'[copy % 2]}{copy}_{path.name}"))
    write_video(Path(folder, "clip.avi"), cv2.imread(str(shapes / "val/0001.png")), frames)


@pytest.fixture
def passes(monkeypatch):
    """The images that reach the model. Set `stop_at` to have a signal arrive at that one."""

    class Passes(list):
        stop_at = None

    seen, run = Passes(), Predictor._predict

    def counted(predictor, named):
        if named and len(seen) == seen.stop_at:
            seen.stop_at = None
            os.kill(os.getpid(), signal.SIGTERM)
        seen.extend(name for name, _ in named)
        return run(predictor, named)

    monkeypatch.setattr(Predictor, "_predict", counted)
    return seen


def test_an_earlier_prediction_does_not_unlock_the_folder(detector, segmenter, masks, capsys):
    data = shutil.copytree(masks, Path("data"))
    assert cli("predict", detector, data / "images", "--out", data) == 0
    before = contents(data)
    assert cli("predict", segmenter, data / "images", "--out", data) == 2
    assert "masks: is there already" in capsys.readouterr().err
    assert contents(data) == before


@pytest.mark.parametrize("name", ["masks/0002.png", "pictures/0003.jpg"])
@pytest.mark.parametrize("origin", ["corrected", "added"])
def test_a_file_that_the_user_has_put_among_ours_stays(name, origin, segmenter, shapes, capsys):
    first = shapes / ("val" if origin == "corrected" else "val/0001.png")
    assert cli("predict", segmenter, first, "--out", "out") == 0
    Image.new("L", (64, 64), 3).save(Path("out", name))
    before = contents("out")
    assert cli("predict", segmenter, shapes / "val", "--out", "out") == 2
    assert name in capsys.readouterr().err
    assert contents("out") == before


def test_the_files_of_every_earlier_prediction_can_be_replaced(detector, segmenter, shapes):
    for run, image in ((detector, "0001"), (segmenter, "0002"), (detector, "0001")):
        assert cli("predict", run, shapes / f"val/{image}.png", "--out", "out") == 0
    assert {*read("out/index.json")["files"], "index.json", MANIFEST} == files_in("out").keys()


@pytest.mark.parametrize("run", ["instance_segmenter", "segmenter", "classifier"])
def test_a_stop_inside_a_video_loses_no_frame(run, shapes, passes, request, capsys):
    write_inputs(shapes, "photos", copies=2)
    command = ("predict", request.getfixturevalue(run), "photos", "--threshold", 0, "--out")
    assert cli(*command, "unbroken") == 0
    whole = list(passes)
    passes.clear()
    passes.stop_at = 5
    assert cli(*command, "out") == 143
    assert "repeat the command" in capsys.readouterr().err
    index = read("out/index.json")
    assert (index["finished"], len(index["images"])) == (False, 3)
    if run != "segmenter":
        assert {row["image_id"] for row in read("out/predictions.json")} == {1, 2, 3}
    assert cli(*command, "out") == 0
    assert passes == whole
    assert files_in("out") == files_in("unbroken")


@pytest.mark.parametrize("change", ["a setting", "an input", "an output"])
def test_what_has_changed_since_the_stop_is_done_again(change, detector, shapes, passes):
    write_inputs(shapes, "photos")
    passes.stop_at = 2
    assert cli("predict", detector, "photos", "--out", "out") == 143
    flags = ["--max-objects", 12] * (change == "a setting")
    if change == "an input":
        shutil.copy(shapes / "train/0001.png", "photos/a0_0001.png")
    if change == "an output":
        Path("out/pictures/a0_0001.jpg").unlink()
    for out in ("out", "unbroken"):
        assert cli("predict", detector, "photos", "--out", out, *flags) == 0
    assert files_in("out") == files_in("unbroken")


def test_two_predictions_cannot_share_a_folder(detector, shapes, capsys):
    Path("out/.cmt-dense-unfinished").mkdir(parents=True)
    with locked(Path("out/.cmt-dense-unfinished"), "", wait=0):
        assert cli("predict", detector, shapes / "val", "--out", "out") == 2
    assert "another prediction is writing there" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("kills", [8, pytest.param(20, marks=pytest.mark.full)])
def test_kills_at_random_moments(kills, instance_segmenter, shapes):
    def started(out):
        marker = Path(out, ".cmt-dense-unfinished/done.jsonl")
        last = marker.stat().st_mtime_ns if marker.exists() else None
        process = start(["predict", instance_segmenter, "data/images", "--out", out])
        while process.is_alive() and (not marker.exists() or marker.stat().st_mtime_ns == last):
            time.sleep(0.002)
        return process

    write_inputs(shapes, "data/images", copies=16, frames=16)
    shutil.copytree(shapes / "train", "data/masks")
    users = files_in("data")
    process = started("unbroken")
    began = time.monotonic()
    assert finish(process)[0] == 0
    length, moments, progress = time.monotonic() - began, random.Random(0), set()

    for _ in range(kills):
        process = started("data")
        time.sleep(moments.uniform(0, length / (0.6 * kills)))
        os.kill(process.pid, moments.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]))
        assert "Traceback" not in finish(process)[1]
        assert files_in("data").items() >= users.items()
        for path in Path("data").glob("*.json"):
            json.loads(path.read_text())
        for path in Path("data").glob("pictures/*.jpg"):
            assert path.read_bytes() == Path("unbroken/pictures", path.name).read_bytes()
        progress.add(len(list(Path("data").glob("pictures/*"))))
    assert len(progress) > kills // 6
    assert finish(started("data"))[0] == 0
    assert files_in("data") == users | files_in("unbroken")


def test_a_stopped_prediction_starts_again_at_another_threshold(detector, shapes, passes):
    """How many objects an image keeps depends on the threshold."""
    command = ("predict", detector, shapes / "val", "--out", "out", "--threshold")
    passes.stop_at = 2
    assert cli(*command, 0.9) == 143
    passes.clear()
    assert cli(*command, 0.1) == 0
    assert len(passes) == 3
