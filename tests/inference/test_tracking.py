"""`predict --track`, with a stand-in model that finds bright squares."""

import os
import signal
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from cmt_dense import Detections, Predictor
from cmt_dense.inference.onnx_model import OnnxModel
from cmt_dense.inference.tracking import TrackWriter
from cmt_dense.media.header import Moment
from cmt_dense.media.video import VideoWriter
from tests.helpers import LIGHT_ONNX, cli, contents, read, rows_of

FRAMES = 24


def scene(frame):
    """The upper square is hidden for three frames, and the lower one comes late."""
    image = np.zeros((96, 160, 3), np.uint8)
    if frame not in (9, 10, 11):
        image[10:34, 4 * frame : 4 * frame + 24] = 90 if frame == 15 else 255
    if frame >= 6:
        image[60:84, 130 - 4 * frame : 154 - 4 * frame] = 255
    return image


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    seen = []

    def find(model, image):
        seen.append(image)
        places = ndimage.find_objects(ndimage.label(image[..., 0] > 45)[0])
        boxes = np.array([[x.start, y.start, x.stop, y.stop] for y, x in places], float).reshape(
            -1, 4
        )
        scores = np.array([0.9 if image[place].mean() > 128 else 0.3 for place in places])
        labels = (boxes[:, 1] > 48).astype(int) + 2 * (abs(boxes[:, 0] - 16) < 2)  # it wavers once
        return Detections(image.shape[1::-1], model.classes, boxes, labels, scores)

    monkeypatch.setattr(OnnxModel, "_predict", find)
    return seen


def write_clip(name):
    with closing(VideoWriter(Path(name).absolute())) as writer:
        for frame in range(FRAMES):
            writer.write(Image.fromarray(scene(frame)), Moment(frame / 10, 0.1))


def track(*inputs, out="out"):
    return cli(
        "predict",
        LIGHT_ONNX,
        *inputs,
        "--track",
        "--threshold",
        0.5,
        "--format",
        "csv",
        "--out",
        out,
    )


def test_each_object_keeps_its_id_and_counts_once(capsys):
    write_clip("=a.mp4")
    write_clip("b.mp4")
    assert track("=a.mp4", "b.mp4") == 0
    first, second, _ = (each["name"] for each in read("out/index.json")["categories"])
    assert read("out/index.json")["counts"] == {first: 2, second: 2}
    assert f"each counted once: 2 {min(first, second)}, 2 " in capsys.readouterr().out
    table = [
        [*map(row.get, ("sequence", "track_id", "class", "first_frame", "last_seconds"))]
        for row in rows_of("out/tracks.csv")
    ]
    assert table == [
        [name, *cells]
        for name in ("'=a", "b")
        for cells in (["1", first, "1", "2.3"], ["2", second, "7", "2.3"])
    ]
    rows = [row for row in read("out/predictions.json") if row["sequence"] == "b"]
    upper = {row["frame"]: row["track_id"] for row in rows if row["bbox"][1] < 48}
    assert upper == {0: None} | {frame: 1 for frame in range(1, FRAMES) if frame not in (9, 10, 11)}
    dim = next(x for x in rows_of("out/objects.csv") if (x["frame"], x["track_id"]) == ("15", "1"))
    assert float(dim["score"]) < 0.5
    boxes = np.loadtxt("out/tracks/b.txt", delimiter=",")
    assert len(boxes) == sum(row["track_id"] is not None for row in rows)
    np.testing.assert_allclose(boxes[0], [2, 1, 5, 11, 24, 24, 0.9, -1, -1, -1])


def test_a_folder_of_frames_is_one_sequence_in_the_order_of_their_numbers():
    Path("walk").mkdir()
    for frame in range(FRAMES):
        Image.fromarray(scene(frame)).save(f"walk/frame_{frame}.png")
    assert track("walk") == 0
    assert [row["frames"] for row in rows_of("out/tracks.csv")] == ["20", "17"]
    assert np.loadtxt("out/tracks/walk.txt", delimiter=",")[-1, 0] == FRAMES
    plain = Predictor(LIGHT_ONNX, threshold=0.5)
    plain.save("walk/frame_8.png", out="plain")
    assert (
        Path("plain/pictures/frame_8.jpg").read_bytes()
        != Path("out/pictures/frame_8.jpg").read_bytes()
    )
    assert "track_id" not in read("plain/predictions.json")[0]


def test_a_stopped_run_ends_with_the_same_ids(seen, monkeypatch):
    write_clip("a.mp4")
    assert track("a.mp4", out="unbroken") == 0
    find = OnnxModel._predict

    def stopping(model, image):
        if len(seen) == FRAMES + 14:
            seen.append(None)
            os.kill(os.getpid(), signal.SIGTERM)
        return find(model, image)

    monkeypatch.setattr(OnnxModel, "_predict", stopping)
    assert [track("a.mp4"), track("a.mp4")] == [143, 0]
    assert len(seen) == 2 * FRAMES + 1
    ours, theirs = (
        {x.name: data for x, data in contents(f).items() if "tracks" in str(x)}
        for f in ("out", "unbroken")
    )
    assert ours == theirs != {}


def test_calls_count_as_frames():
    predictor = Predictor(LIGHT_ONNX, track=True, threshold=0.5)
    ids = [predictor(scene(frame)).track_ids.tolist() for frame in range(5, 9)]
    assert ids == [[-1], [1, -1], [1, 2], [1, 2]]


def test_only_the_tracks_that_may_go_on_are_held(tmp_path):
    table = []
    with (tmp_path / "boxes.txt").open("w") as boxes:
        writer = TrackWriter("a", {1: "fish"}, boxes, table.append)
        for step in range(1000):
            row = {"track_id": 1 + step // 10, "bbox": [0, 0, 1, 1], "score": 1, "category_id": 1}
            writer.add(step, step, None, [row])
    assert 95 <= len(table) < 100
    writer.close()
    assert writer.counts == {"fish": 100}


def test_a_model_without_objects_is_refused(segmenter, shapes, capsys):
    assert cli("predict", segmenter, shapes / "val", "--track") == 2
    assert "--track: needs a model that finds objects" in capsys.readouterr().err
