import time
from pathlib import Path

import pytest

from cmt_dense import CMT
from cmt_dense.analysis.gpu_check import choosing, parts
from cmt_dense.analysis.gpu_check.probe import covered
from cmt_dense.analysis.gpu_check.report import Part, check
from cmt_dense.analysis.speed import contenders
from cmt_dense.kernels.candidates import CANDIDATES, is_on
from tests.helpers import ROOT, TINY, tiny_config


def running(code):
    def run(bench):
        yield "begun"
        yield bench.python("-c", code)

    return run


def test_a_part_that_fails_or_hangs_does_not_stop_the_others():
    chosen = [
        Part("Crash", running("import os; raise OSError(os.path.abspath('a```b'))"), 0),
        Part("Hang", running("import time; time.sleep(600)"), 0),
        Part("Last", running("print('fine')"), 0.885),
    ]
    assert not check("cpu", Path("report.md"), 120, ROOT, chosen)
    title, crash, hang, last = Path("report.md").read_text().split("\n## ")
    assert "1 of 3 parts passed" in title
    assert "````text\nbegun\n" in crash
    assert "OSError: <temp>/a```b\nExit status 1\n````" in crash
    assert hang.startswith("Hang: FAILED")
    assert "time limit" in hang
    assert last.startswith("Last: passed")


@pytest.mark.slow
@pytest.mark.full
def test_a_training_is_measured_before_and_after_its_stop(masks, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_WEIGHTS", "")
    bench = parts.Bench("cpu", tmp_path, ROOT, deadline=time.monotonic() + 600)
    config = tiny_config(tmp_path, "transposed_cmt_ti_small")
    command = bench.command
    smaller = ("--pretrained", "none", "--batch-size", 1)
    monkeypatch.setattr(bench, "command", lambda *a, **k: command(*a, *smaller, **k))
    started, resumed = parts.training(bench, config, "--data", masks)
    assert started.startswith("started: ")
    assert resumed.startswith("resumed: ")
    assert all("s a step" in line and "% of the time" in line for line in (started, resumed))


def test_overlapping_kernels_count_once():
    assert covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


@pytest.mark.usefixtures("plain")
def test_the_candidate_that_is_faster_is_chosen(monkeypatch):
    def timed(step, device):
        seconds.clear()
        step()
        return seconds[0]

    def build(name, settings):
        model = CMT(TINY).train(settings.mode == "train")
        model.register_forward_pre_hook(lambda *_: seconds.append(1 - 0.2 * is_on("keep-maps")))
        return model

    seconds = []
    monkeypatch.setattr(choosing, "timed", timed)
    monkeypatch.setattr(contenders, "build", build)
    chooser = choosing.Chooser(contenders.Settings(image_size=(64, 64), repeats=1))
    lines = list(chooser.report(["narrow-values", "keep-maps", "nonsense"]))
    assert "inference 1.00, train 1.00" in lines[0]
    assert lines[3].startswith("nonsense: failed")
    assert lines[-1].startswith("With CMT_DENSE_CUDA=keep-maps, train takes 0.80 of")
    assert {*choosing.TRIALS} == {*CANDIDATES, "--compile"}


def test_a_candidate_that_is_wrong_or_slows_another_mode_is_not_chosen():
    fast, slow = choosing.Timing([1] * 4, [2] * 4), choosing.Timing([3] * 4, [2] * 4)
    assert choosing.is_worthwhile(1e-3, [fast])
    assert not choosing.is_worthwhile(float("nan"), [fast])
    assert not choosing.is_worthwhile(1e-3, [fast, slow])
    assert not choosing.is_worthwhile(1e-3, [choosing.Timing([1, 1, 2.1, 2.1], [2] * 4)])
