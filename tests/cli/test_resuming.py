"""Whatever stops a run, it goes on to the weights of one that was never stopped."""

import json
import multiprocessing
import os
import random
import shlex
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.data.mm.load_image import LoadImage
from cmt_dense.files import PARTIAL
from cmt_dense.run_files import last_checkpoint
from cmt_dense.runner import loops
from cmt_dense.runs import work_dir
from tests import mishaps
from tests.helpers import cli, contents, last_weights, log_of, metrics_of, spoil, tiny_config
from tests.mishaps import finish, start

RANDOM = "model['backbone']['drop_path_rate'] = 0.2\n" + mishaps.HOOK
BY_STEPS = """
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=6, val_interval=4)
train_dataloader = dict(sampler=dict(type="InfiniteSampler"))
param_scheduler = [dict(type="PolyLR", by_epoch=False, end=6)]
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=2))
log_processor = dict(by_epoch=False)
"""
# Each takes six steps.
RECIPES = {
    "boxes": ("retinanet_cmt_ti_small", "train_cfg = dict(val_interval=1)", ["--epochs", 3]),
    "instances": (
        "mask_rcnn_cmt_ti_small",
        "model['train_cfg'] = dict(rcnn=dict(sampler=dict(num=8)))\n"
        "model['test_cfg'] = dict(rcnn=dict(max_per_img=10))",
        ["--epochs", 3, "--batch-size", 4],
    ),
    "labels": ("dilated_cmt_ti_small", BY_STEPS, []),
}
WORKERS = ["--cfg-options", "train_dataloader.num_workers=2", "val_dataloader.num_workers=1"]
WORKERS += ["val_dataloader.persistent_workers=True"]


class Runs:
    def __init__(self, folder, shapes, masks):
        self.folder, self.shapes, self.masks = folder, shapes, masks

    def command(self, kind, target):
        base, extra, flags = RECIPES[kind]
        (self.folder / kind).mkdir(exist_ok=True)
        config = tiny_config(self.folder / kind, base, RANDOM + extra)
        data = self.masks if kind == "labels" else self.shapes
        size = ["--image-size", 64, 64, "--seed", 1]
        return ["train", config, "--data", data, "--work-dir", target, *size, *flags]

    def unbroken(self, kind):
        target = self.folder / kind / "unbroken"
        if not target.exists():
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("MISHAP", "")
                assert cli(*self.command(kind, target)) == 0
        return target


@pytest.fixture(scope="module")
def runs(tmp_path_factory, shapes, masks):
    return Runs(tmp_path_factory.mktemp("runs"), shapes, masks)


def assert_same_run(first, second):
    torch.testing.assert_close(last_weights(first), last_weights(second), atol=0, rtol=0)
    assert metrics_of(first) == metrics_of(second)
    best = [read_checkpoint(Path(run, "best.pth"))["state_dict"] for run in (first, second)]
    torch.testing.assert_close(*best, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "mishap", "step"),
    [
        ("boxes", "SIGINT 2", 3),
        ("boxes", "SIGTERM 1", 2),
        ("boxes", "in-evaluation 6", 6),
        ("instances", "SIGTERM 2", 3),
        ("labels", "SIGINT 2", 3),
    ],
)
def test_a_signal_leaves_a_run_that_resumes_exactly(kind, mishap, step, runs, monkeypatch, capsys):
    monkeypatch.setenv("MISHAP", mishap)
    assert cli(*runs.command(kind, "my run")) == (130 if "SIGINT" in mishap else 143)
    assert f"cmt-dense train '{Path.cwd()}/my run' --resume" in capsys.readouterr().err
    assert read_checkpoint(last_checkpoint(Path("my run")))["meta"]["iter"] == step

    loaded, load = [], LoadImage.transform
    with monkeypatch.context() as patch:
        patch.delenv("MISHAP")
        patch.setattr(
            LoadImage, "transform", lambda s, r: loaded.append(r["img_path"]) or load(s, r)
        )
        assert cli("train", "my run", "--resume") == 0
    assert sum("/train/" in path for path in loaded) == 4 * (6 - step)  # none again, to catch up
    assert_same_run("my run", runs.unbroken(kind))
    assert not list(Path("my run").glob("step_*"))


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_that_reaches_the_data_workers_too(name, runs):
    code, errors = finish(start([*runs.command("boxes", "run"), *WORKERS], f"group-{name} 2"))
    assert (code, "Traceback" in errors) == (128 + getattr(signal, name), False), errors
    assert cli("train", "run", "--resume", "--cfg-options", "train_dataloader.num_workers=0") == 0
    assert_same_run("run", runs.unbroken("boxes"))


@pytest.mark.slow
@pytest.mark.parametrize("kills", [8, pytest.param(20, marks=pytest.mark.full)])
def test_kills_at_random_moments(kills, runs):
    def wait_for_training(process, folder):
        while process.is_alive() and not Path(folder, "started").exists():
            time.sleep(0.01)

    longer = ("--epochs", 24, "--cfg-options", "train_cfg.val_interval=4")
    process = start([*runs.command("boxes", "unbroken"), *longer])
    wait_for_training(process, "unbroken")
    began = time.monotonic()
    assert finish(process)[0] == 0
    length, moments = time.monotonic() - began, random.Random(0)

    steps = set()
    for kill in range(kills):
        Path("run/started").unlink(missing_ok=True)
        again = ["train", "run"] if kill else [*runs.command("boxes", "run"), *longer]
        process = start([*again, "--resume"])
        if kill % 5 < 4:  # every fifth dies as it starts up
            wait_for_training(process, "run")
        time.sleep(moments.uniform(0, length / (0.6 * kills)))
        process.kill()
        assert finish(process)[0] in (-signal.SIGKILL, 0)
        saved = [read_checkpoint(path)["meta"]["iter"] for path in Path("run").glob("*.pth")]
        assert max(saved, default=0) >= max(steps, default=0)
        steps.add(max(saved, default=0))
    assert len(steps) > kills // 6
    assert finish(start(["train", "run", "--resume"]))[0] == 0
    assert_same_run("run", "unbroken")
    assert not list(Path("run").glob(f"{PARTIAL}*"))


def test_a_full_disk_keeps_the_previous_checkpoint(runs):
    code, errors = finish(start(runs.command("boxes", "run"), "full-disk 3"))
    assert (code, "Traceback" in errors) == (2, False)
    assert "epoch_1.pth is intact" in errors
    assert sorted(path.name for path in Path("run").glob("*.pth*")) == ["best.pth", "epoch_1.pth"]
    assert cli(*runs.command("boxes", "run"), "--resume") == 0
    assert_same_run("run", runs.unbroken("boxes"))


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        ("nan-weight 2", "after step 2 of 6, in epoch 2: loss is nan, loss_cls is nan"),
        ("nan-gradient 3", "holds NaN or infinity"),
    ],
)
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(
    mishap, message, runs, monkeypatch, capsys
):
    monkeypatch.setenv("MISHAP", mishap)
    assert cli(*runs.command("boxes", "run")) == 2
    errors = capsys.readouterr().err
    assert message in errors
    assert errors.partition("last good checkpoint is ")[2].split()[0].endswith("run/epoch_1.pth.")
    assert last_checkpoint(Path("run")).name == "epoch_1.pth"
    assert all(tensor.isfinite().all() for tensor in last_weights("run").values())


def test_workers_that_stay_between_epochs_load_the_same_batches(runs, monkeypatch):
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(None) or fork())
    kept = ["train_dataloader.num_workers=2", "train_dataloader.persistent_workers=True"]
    assert cli(*runs.command("boxes", "run"), "--cfg-options", *kept, "custom_hooks=None") == 0
    assert len(forks) == 2
    assert not multiprocessing.active_children()
    assert_same_run("run", runs.unbroken("boxes"))


def test_a_damaged_checkpoint_is_refused_and_the_one_before_it_is_named(runs, capsys):
    run = shutil.copytree(runs.unbroken("boxes"), Path("run"))
    for name in ("epoch_3.pth", "best.pth"):
        spoil(run / name)
    for command in (["test", run], ["train", run, "--resume"]):
        assert cli(*command) == 2
        errors = capsys.readouterr().err
        assert "epoch_3.pth: damaged" in errors
    advice = shlex.split(errors.splitlines()[-1])
    assert advice[-1] == "run/epoch_2.pth"
    assert cli(*advice[1:]) == 0
    assert "best.pth: damaged" in log_of(run)
    torch.testing.assert_close(last_weights(run), last_weights(runs.unbroken("boxes")))


def test_a_long_epoch_is_saved_by_the_clock(runs, monkeypatch):
    monkeypatch.setattr(loops, "SAVE_EVERY_SECONDS", 0)
    assert cli(*runs.command("boxes", "run")) == 0
    assert "Saved step_3.pth" in log_of("run")
    assert {p.name for p in Path("run").glob("*.pth")} == {"best.pth", "epoch_2.pth", "epoch_3.pth"}
    assert_same_run("run", runs.unbroken("boxes"))


def test_a_checkpoint_describes_its_run(runs):
    run = runs.unbroken("boxes")
    for path in run.glob("*.pth"):
        record = read_checkpoint(path)["meta"]["cmt_dense"]
        assert (record["format"], record["classes"]) == (1, ["circle", "star", "triangle"])
        assert json.loads(record["config"]) == json.loads((run / "run.json").read_text())


def test_test_says_when_a_run_is_unfinished(runs):
    for name in ("epoch_2", "epoch_3"):
        assert cli("test", runs.unbroken("boxes") / f"{name}.pth", "--work-dir", name) == 0
        assert ("from the middle of its run, at step 4" in log_of(name)) == (name == "epoch_2")


def test_a_checkpoint_of_a_later_format_is_refused(runs, capsys):
    run = shutil.copytree(runs.unbroken("boxes"), Path("run"))
    checkpoint = read_checkpoint(run / "epoch_3.pth")
    checkpoint["meta"]["cmt_dense"]["format"] = 2
    torch.save(checkpoint, run / "epoch_3.pth")
    assert cli("test", run) == 2
    assert "epoch_3.pth: has format 2, from a newer cmt-dense" in capsys.readouterr().err


def test_a_run_without_the_optional_records_resumes_and_evaluates(runs):
    run = shutil.copytree(runs.unbroken("boxes"), Path("run"))
    for name in ("best.pth", "epoch_3.pth"):
        (run / name).unlink()
    checkpoint = read_checkpoint(run / "epoch_2.pth")
    del checkpoint["meta"]["cmt_dense"]
    torch.save(checkpoint, run / "epoch_2.pth")
    document = json.loads((run / "run.json").read_text())
    del document["folder"]
    for key in ("run_size", "randomness", "benchmark"):
        del document["config"][key]
    (run / "run.json").write_text(json.dumps(document))
    assert cli("test", run) == cli("train", run, "--resume") == 0
    torch.testing.assert_close(last_weights(run), last_weights(runs.unbroken("boxes")))


def test_a_copy_with_its_data_needs_nothing_of_the_original(runs, monkeypatch):
    shutil.copytree(runs.shapes, "here/data")
    written = ("val_evaluator.outfile_prefix=" + os.path.abspath("here/run/val"),)  # noqa: PTH100
    stock_best = "default_hooks.checkpoint.save_best=coco/bbox_mAP"
    flags = ("--data", "here/data", "--cfg-options", *written, stock_best)
    monkeypatch.setenv("MISHAP", "SIGTERM 2")
    assert cli(*runs.command("boxes", "here/run"), *flags) == 143
    monkeypatch.delenv("MISHAP")
    shutil.copytree("here", "there")
    shutil.rmtree("here/data")
    before = contents("here")
    assert cli("train", "there/run", "--resume") == cli("test", "there/run/best.pth") == 0
    assert contents("here") == before
    assert len(list(Path("there/run").glob("best_coco_bbox_mAP_*.pth"))) == 1
    assert_same_run("there/run", runs.unbroken("boxes"))


def test_resuming_on_much_less_data_is_refused(runs, capsys):
    run = shutil.copytree(runs.unbroken("boxes"), Path("run"))
    fewer = ("--cfg-options", "train_dataloader.dataset.indices=4")
    assert cli("train", run, "--resume", *fewer) == 2
    assert "cannot resume with another training set" in capsys.readouterr().err


def test_two_trainings_cannot_share_a_folder(runs, monkeypatch, capsys):
    monkeypatch.setattr(work_dir, "_LOCK_WAIT_SECONDS", 0)
    with work_dir.claimed(Path("run")):
        assert cli(*runs.command("boxes", "run")) == 2
    assert "another training is running there" in capsys.readouterr().err
