import time
from pathlib import Path

import pytest

from cmt_dense.analysis.gpu_check import parts
from cmt_dense.analysis.gpu_check.probe import covered
from cmt_dense.analysis.gpu_check.report import Part, check
from tests.helpers import ROOT, tiny_config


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
