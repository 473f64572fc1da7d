"""tools/accuracy_benchmark.py, and its report."""

import json
import os
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.helpers import metrics_of, read
from tools import accuracy_report

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it pins cores as only Linux can")

# Stands for Ultralytics' Python. At size 32 it finds every object, and at any other it finds none.
PEER = """#!{python}
import json, pathlib, sys
step = sys.argv[6]
flags = dict(zip(sys.argv[7::2], sys.argv[8::2]))
with open({calls!r}, "a") as calls:
    print(step, file=calls)
if step == "predict":
    objects = json.loads(pathlib.Path(flags["--truth"]).read_text())["annotations"]
    rows = [each | dict(score=1) for each in objects if flags["--size"] == "32"]
    pathlib.Path(flags["--file"]).write_text(json.dumps(rows))
if step == "export":
    pathlib.Path(flags["--file"]).touch()
"""


@pytest.fixture
def benchmark():
    from tools import accuracy_benchmark

    cores = os.sched_getaffinity(0)
    yield accuracy_benchmark
    os.sched_setaffinity(0, cores)


@pytest.fixture
def with_peer(benchmark, shapes, monkeypatch):
    monkeypatch.setattr(benchmark, "detector_in", lambda file: len)
    (peer := Path("peer")).write_text(PEER.format(python=sys.executable, calls="calls"))
    peer.chmod(0o755)
    flags = "--out out --contenders yolo-scratch --ultralytics peer --seeds 0 --yolo-sizes 64 32"
    return lambda *more: benchmark.main([str(shapes), *flags.split(), *more])


def test_the_peer_gets_its_best_size_and_nothing_runs_twice(with_peer, capsys):
    with_peer()
    assert "| yolo-scratch at 32 | 0.0 | 1.000 | 1.000 | One seed |" in capsys.readouterr().out
    assert [each["scores"]["val"]["AP"] for each in read("out/results.json")] == [0, 1]
    assert Image.open("out/results.png").format == "PNG"
    calls = Path("calls").read_text()
    assert calls.count("train") == 2
    with_peer()
    assert Path("calls").read_text() == calls


def test_it_refuses_what_would_spoil_the_comparison(with_peer, capsys):
    with pytest.raises(SystemExit, match="has no test split"):
        with_peer("--split", "test")
    with pytest.raises(SystemExit, match="--device was cpu"):
        with_peer("--device", "cuda")
    with pytest.raises(SystemExit, match="new or empty folder"):
        with_peer("--out", ".")
    with pytest.raises(SystemExit):
        with_peer("--contenders", "yolo-coco")
    assert "needs --yolo-weights" in capsys.readouterr().err
    assert not Path("calls").exists()


def test_it_does_not_continue_on_another_processor(benchmark, with_peer, monkeypatch):
    monkeypatch.setattr(benchmark, "has_fast_bfloat16", lambda: True)
    with_peer()
    before = read("out/results.json")
    assert before[0]["hardware"].startswith("1 core of ")
    monkeypatch.setattr(benchmark, "has_fast_bfloat16", lambda: False)
    with pytest.raises(SystemExit, match=r"the hardware was 1 core of .*bfloat16"):
        with_peer()
    assert read("out/results.json") == before


def test_a_failed_training_names_its_log(with_peer):
    Path("peer").write_text("#!/bin/sh\necho no memory; exit 1")
    with pytest.raises(SystemExit, match=r"log\.txt: yolo-scratch failed to train"):
        with_peer()
    assert next(Path("out").rglob("log.txt")).read_text() == "no memory\n"


def test_label_masks_are_scored_over_all_images_without_their_ignored_pixels():
    from tools.accuracy_data import Masks

    data = Masks(Path("set"), "semantic")
    pairs = {"a": ([0, 0, 1, 255], [0, 1, 1, 2]), "b": ([1, 1, 1, 1], [1, 1, 1, 3])}
    for name, rows in pairs.items():
        for folder, row in zip((data.truth("val"), Path("found")), rows, strict=True):
            folder.mkdir(parents=True, exist_ok=True)
            Image.frombytes("L", (4, 1), bytes(row)).save(folder / f"{name}.png")
    assert data.scores("val", Path("found")) == {"mIoU": pytest.approx((1 / 2 + 4 / 6 + 0) / 3)}


def trial(data, contender, val, test, size=None, hardware="1 core"):
    scores = {"val": {"AP": val, "AP50": 1}, "test": {"AP": test, "AP50": 1}}
    costs = dict(seconds=480, minutes=8, latency=1, latency_at_640=2)
    return dict(
        data=data, contender=contender, size=size, hardware=hardware, scores=scores, **costs
    )


def test_the_size_is_chosen_on_val_and_the_ratio_is_a_geometric_mean(capsys):
    trials = [trial("a", "ours", 0, 0.3), trial("a", "ours", 0, 0.5), trial("b", "ours", 0, 0.8)]
    trials += [trial("a", "peer", 0.2, 0.9, 64), trial("a", "peer", 0.3, 0.2, 32)]
    trials += [trial("b", "peer", 0.1, 0.1, 32)]
    Path("first.json").write_text(json.dumps(trials[:4]))
    Path("second.json").write_text(json.dumps(trials[4:]))
    accuracy_report.main(["first.json", "second.json", "--split", "test"])
    table = capsys.readouterr().out
    assert "| a | ours | 8.0 | 0.400 | 1.000 | 0.200 | 1 | 2 |" in table
    assert "peer is 4.00, as a geometric mean of 2.00 on a, 8.00 on b." in table


def test_trials_on_other_hardware_are_neither_seeds_nor_peers(capsys):
    trials = [trial("a", "ours", 0.2, 0), trial("a", "ours", 0.6, 0, hardware="8 cores")]
    trials += [trial("a", "peer", 0.3, 0, hardware="8 cores"), trial("b", "ours", 0.9, 0)]
    trials += [trial("b", "peer", 0.1, 0, hardware="8 cores")]
    Path("all.json").write_text(json.dumps(trials))
    accuracy_report.main(["all.json", "--plot", "all.png"])
    one, eight = capsys.readouterr().out.split("On 8 cores:")
    assert "| a | ours | 8.0 | 0.200 | 1.000 | One seed |" in one
    assert "geometric mean" not in one
    assert "peer is 2.00, as a geometric mean of 2.00 on a." in eight


@pytest.mark.full
def test_our_miou_is_the_one_that_train_prints(benchmark, masks):
    flags = "--out out --contenders ours --seeds 0 --time 30s"
    benchmark.main([str(masks), *flags.split()])
    (result,) = read("out/results.json")
    printed = metrics_of(next(Path("out").glob("*/ours*/run")))
    assert 0 < 100 * result["scores"]["val"]["mIoU"] == pytest.approx(printed["mIoU"], abs=0.5)


@pytest.mark.full
def test_our_score_is_the_one_that_train_prints(benchmark, shapes):
    flags = "--out out --contenders ours --seeds 0 --time 30s"
    benchmark.main([str(shapes), *flags.split()])
    (result,) = read("out/results.json")
    printed = metrics_of(next(Path("out").glob("*/ours*/run")))
    assert 0 < result["scores"]["val"]["AP"] == pytest.approx(printed["coco/segm_mAP"], abs=0.01)
    assert 0 < result["latency"] < result["latency_at_640"]
