"""What a run shows, and the flags that go with it."""

import io
import re
import shlex
import sys
from functools import partial
from pathlib import Path

import pytest

from cmt_dense import console
from cmt_dense.run_files import last_checkpoint
from cmt_dense.runs.config_tree import LOADERS
from tests.helpers import cli, configured, log_of, quick_train, read, tiny_config

NOISY = """
import logging, warnings, mmdet
from mmengine.hooks import Hook

class Noisy(Hook):
    def before_train(self, runner):
        warnings.warn_explicit("idle", UserWarning, mmdet.__file__, 1)
        warnings.warn("mine")
        runner.logger.warning("look at this")

    def after_val_epoch(self, runner, metrics):
        metrics["mIoU"] = [0, 10, 30.001, 20, 30, 40, 50, 60][runner.epoch]
"""


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """A segmenter with a hook that warns, and that sets each epoch's score."""
    Path("scripted_hook.py").write_text(NOISY)
    monkeypatch.syspath_prepend(tmp_path)
    hooks = "custom_hooks = [dict(type='scripted_hook.Noisy', priority='HIGHEST')]"
    return tiny_config(tmp_path, "transposed_cmt_ti_small", hooks)


def test_a_log_file_gets_a_line_an_evaluation_and_patience_ends_the_run(scripted, masks, capsys):
    with pytest.warns(UserWarning, match="mine") as shown:
        assert quick_train(scripted, masks, "run", "--patience", 2, epochs=7) == 0
    assert "idle" not in [str(each.message) for each in shown]
    assert "UserWarning: idle" in log_of("run")
    out, err = capsys.readouterr()
    assert not re.search("[\r\x1b]|mmengine - ", out + err)
    lines = out.splitlines()
    assert "Warning: look at this" in lines
    scores = re.findall(r"Epoch (\d)/7, loss \d\S+; mIoU (\d+).*?( \(best so far\))?$", out, re.M)
    assert [(int(n), int(score), bool(best)) for n, score, best in scores] == [
        (1, 10, True),
        (2, 30, True),
        (3, 20, False),
        (4, 30, False),
    ]
    assert lines[-5].startswith("mIoU 30.00, pixel accuracy")
    assert lines[-4].startswith("Warning: The run was too short: 8 step(s)")
    assert lines[-3:] == [  # 30.001 prints as the last score does, so best.pth is not offered
        "Stopped early, after 2 evaluation(s) without a better score",
        "Results are in run",
        "Next: cmt-dense test run",
    ]
    assert len(lines) <= 14

    assert cli(*shlex.split(lines[-1])[2:]) == 0
    out = capsys.readouterr().out
    assert "middle of its run" not in out
    assert cli(*shlex.split(out.splitlines()[-1])[2:]) == 0
    assert len(read("predictions/index.json")["images"]) == 1

    assert cli("train", "run", "--resume") == 0
    assert last_checkpoint(Path("run")).name == "epoch_4.pth"
    assert cli("train", "run", "--resume", "--patience", 3) == 0
    assert last_checkpoint(Path("run")).name == "epoch_7.pth"


def test_a_terminal_gets_a_bar_and_the_way_to_a_better_checkpoint(scripted, masks, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(sys, "stdout", terminal)
    # A fast machine would finish an epoch before the bar is due to be drawn again.
    monkeypatch.setattr("cmt_dense.runner.hooks.progress", partial(console.progress, mininterval=0))
    assert quick_train(scripted, masks, "run", "--patience", 1, epochs=7) == 0
    shown = terminal.getvalue()
    assert re.search(r"\rTraining +\d+%\|.*\| [1-9]\d*/\d+ .*epoch \d/7, loss \d", shown)
    assert "An earlier evaluation scored better, 30.00: see run/best.pth\n" in shown
    assert shown.endswith("Next: cmt-dense test run/best.pth\n")


def test_test_prints_its_tables_and_verbose_the_whole_log(segmenter, capsys):
    assert cli("test", segmenter, "--work-dir", "quiet") == 0
    out = capsys.readouterr().out
    assert out.startswith("per class results")
    assert "val split: 3 images" not in out
    assert "val split: 3 images" in log_of("quiet")
    assert cli("test", segmenter, "--work-dir", "loud", "--verbose") == 0
    assert "val split: 3 images" in capsys.readouterr().out


def test_a_slow_job_leaves_whole_lines_in_a_file(monkeypatch, capsys):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0)
    with console.progress("Training", 2, "step") as bar:
        bar.update()
        console.say("between")
        bar.update()
    lines = capsys.readouterr().err.split("\n")
    assert [line.rpartition(",")[0] for line in lines] == [
        *(f"Training: {50 * n}%, {n} of 2 steps" for n in range(3)),
        "",
    ]


def test_a_notebook_gets_a_bar_on_its_standard_output(monkeypatch):
    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stdout", stream)
    console.progress("Training", 2, "step").close()
    assert stream.getvalue().startswith("\rTraining   0%|")


def test_lr_moves_the_whole_curve_and_workers_reach_every_loader():
    before = configured("classifier_cmt_s_imagenet").cfg
    after = configured("classifier_cmt_s_imagenet", lr=1e-6, workers=3).cfg
    assert after.optim_wrapper.optimizer.lr == 1e-6
    old, new = (
        cfg.param_scheduler[-1].eta_min / cfg.optim_wrapper.optimizer.lr for cfg in (before, after)
    )
    assert new == pytest.approx(old)
    assert 0 < new < 1
    assert [after[name].num_workers for name in LOADERS] == [3] * 3
    assert after.default_workers is None
