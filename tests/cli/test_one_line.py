"""`train --data DIR` chooses the rest."""

import shlex
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from mmengine.registry import DATASETS
from safetensors.torch import load_file

import cmt_dense
from cmt_dense import shipped
from cmt_dense.compat import checkpoint
from cmt_dense.data import dataset as datasets
from cmt_dense.data import discovery
from cmt_dense.options.commands import TrainOptions
from cmt_dense.runner.time_budget import TimeBudget
from cmt_dense.runs.record import RunRecord
from cmt_dense.tasks.building import in_scope
from cmt_dense.training import plan as planning
from cmt_dense.training import train as training
from cmt_dense.training.configure import training_data
from cmt_dense.training.device import Speed
from cmt_dense.training.recipes import load_for_training
from tests import label_sets, published
from tests.helpers import (
    ROOT,
    cli,
    configured,
    last_weights,
    log_of,
    read,
)
from tests.mishaps import interrupt_after


@pytest.mark.parametrize("kind", ["boxes", "shapes", "masks", "cells"])
def test_the_printed_command_does_the_same(kind, request, capsys):
    boxes = label_sets.shots(6, size=(64, 64), objects=[("a", (8, 8, 30, 30))])
    data = (
        label_sets.write_set("my data", boxes) if kind == "boxes" else request.getfixturevalue(kind)
    )
    flags = ("--pretrained", "none", "--epochs", 1, "--seed", 0, "--work-dir", "first")
    assert cli("train", "--data", data, *flags) == 0
    lines = capsys.readouterr().out.splitlines()
    _, *words = shlex.split(lines[lines.index("This is the same as:") + 1])
    assert words[1].startswith(
        dict(boxes="light_det", shapes="light_ins", masks="light_seg", cells="class")[kind]
    )
    assert {"--arch", "--image-size", "--batch-size"} <= {*words}
    assert cli(*words, "--work-dir", "second") == 0
    torch.testing.assert_close(last_weights("first"), last_weights("second"), rtol=0, atol=0)


@pytest.fixture
def offline(monkeypatch):
    """The URLs that were asked for."""

    def unreachable(url, *args, **options):
        asked.append(url)
        raise OSError("no route")

    asked = []
    monkeypatch.setattr(checkpoint.torch.hub, "download_url_to_file", unreachable)
    return asked


@pytest.mark.parametrize(
    ("kind", "flags", "parts"),
    [
        ("shapes", ["--task", "detection"], {"backbone", "neck", "bbox_head"}),
        ("shapes", [], {"backbone", "neck", "bbox_head"}),
        ("masks", [], {"backbone", "neck"}),
        ("cells", [], {"backbone"}),
    ],
)
def test_each_task_starts_from_the_shipped_weights(kind, flags, parts, offline, request, capsys):
    flags = [*flags, "--max-time", "5m", "--epochs", 1, "--lr", 1e-12, "--work-dir", "run"]
    assert cli("train", "--data", request.getfixturevalue(kind), *flags) == 0
    printed = capsys.readouterr().out
    assert "weights that ship with cmt-dense" in printed
    assert "requires_grad" not in printed
    assert offline == []
    trained, first = last_weights("run"), load_file(shipped.weights_file(shipped.WEIGHTS))
    learned = [name for name in first if "running_" not in name and "to_scores" not in name]
    assert {name.partition(".")[0] for name in learned if name in trained} == parts
    for name in trained.keys() & learned:
        torch.testing.assert_close(trained[name], first[name].float(), msg=name)
    assert str(ROOT) not in Path("run/run.json").read_text()


def test_a_score_on_cocos_val_split_comes_with_a_warning(shapes):
    shutil.copytree(shapes, "coco")
    for split in ("train", "val"):
        Path("coco", split).rename(f"coco/{split}2017")
        Path(f"coco/annotations/{split}.json").rename(
            f"coco/annotations/instances_{split}2017.json"
        )
    flags = dict(data="coco", task="detection", epochs=1, max_time="5m")
    assert "half of COCO's val2017" in "".join(cmt_dense.train(**flags).warnings)
    assert "val2017" not in "".join(cmt_dense.train(pretrained="none", **flags).warnings)


def test_larger_weights_that_cannot_be_fetched_give_way_to_ours(
    masks, offline, monkeypatch, capsys
):
    def chosen():
        options = TrainOptions(data=masks)
        setup = load_for_training(options)
        dataset = training_data(setup, options, RunRecord())
        return planning.make_plan(setup, options, dataset, time.monotonic() + 1000).arch

    speeds = {"micro": 1e9, "ti": 1e8, "s": 1e5}
    monkeypatch.setattr(planning, "measure_speed", lambda cmt: Speed(speeds[cmt["arch"]]))
    assert chosen() == "micro"
    assert "there is time for CMT-Ti, but" in (errors := capsys.readouterr().err)
    assert "no route" in errors
    (cache := Path(torch.hub.get_dir(), "checkpoints")).mkdir(exist_ok=True)
    published.save(cache / "cmt_tiny.pth", published.weights("ti"))
    assert chosen() == "ti"


def test_repeating_a_stopped_command_with_resume_goes_on_with_its_plan(masks, monkeypatch, capsys):
    words = ("train", "--data", masks, "--max-time", "1h", "--pretrained", "none")
    monkeypatch.setattr(planning, "measure_speed", lambda backbone: Speed(20))
    with monkeypatch.context() as stopping:
        interrupt_after(stopping, 1)
        assert cli(*words) == 130
    planned = read("work_dirs/light_seg_cmt_n_small/run.json")["config"]
    assert len(planned["plan"]) == 3
    assert planned["train_cfg"]["max_epochs"] > 1
    monkeypatch.setattr(planning, "measure_speed", pytest.fail)
    assert cli(*words, "--resume") == 0
    assert "Resuming at step 1" in capsys.readouterr().out


def test_the_data_is_read_and_the_options_are_applied_once(shapes, monkeypatch):
    calls = Counter()

    def count(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: calls.update([name]) or function(*a, **k))

    count(discovery.LabelKind, "_search")
    count(datasets, "choose_splits")
    count(training, "apply_options")
    count(training, "check_config_data")
    assert cli("train", "--data", shapes, "--max-time", "1s", "--pretrained", "none") == 0
    assert list(calls.values()) == [1] * 4


def test_a_named_variant_starts_from_its_published_weights_or_says_why_not(masks, offline, capsys):
    words = ("train", "--data", masks, "--arch", "ti", "--epochs", 1, "--work-dir", "run")
    assert cli(*words) == 2
    assert "pass --pretrained FILE, or leave out --arch" in capsys.readouterr().err
    assert not Path("run").exists()
    (cache := Path(torch.hub.get_dir(), "checkpoints")).mkdir(exist_ok=True)
    published.save(cache / "cmt_tiny.pth", published.weights("ti"))
    assert cli(*words) == 0
    assert "CMT-Ti (arch='ti') tensors from https://" in log_of("run")
    assert "cmt_dense://" not in str(read("run/run.json")["config"]["model"])


def test_a_variant_without_weights_starts_from_scratch_and_says_so(masks, offline, capsys):
    assert cli("train", "--data", masks, "--arch", "n", "--epochs", 1, "--work-dir", "run") == 0
    assert "CMT-N has no weights" in capsys.readouterr().out
    assert "Loaded" not in log_of("run")


def test_steps_that_the_plan_had_to_spare_bring_no_warning(masks, monkeypatch, capsys):
    monkeypatch.setattr(planning, "_MOST_EPOCHS", 4)
    monkeypatch.setattr(planning, "_MOST_STEPS", 4)
    monkeypatch.setattr(TimeBudget, "stride", lambda self, step, _, steps: min(2, steps - step))
    flags = ("--pretrained", "none", "--max-time", "1h", "--work-dir", "run")
    assert cli("train", "--data", masks, *flags) == cli("test", "run") == 0
    assert "2 of 4 steps were left out" in log_of("run")
    assert "left out" not in "".join(capsys.readouterr())


def test_crops_have_the_size_that_was_asked_for(shapes):
    cfg = configured("light_det_cmt_micro", data=shapes, image_size=(640, 480), crop_size=96).cfg
    with in_scope(cfg):
        assert DATASETS.build(cfg.train_dataloader.dataset)[0]["inputs"].shape == (3, 96, 96)
    with pytest.raises(cmt_dense.UserError, match="a multiple of 32"):
        configured("light_det_cmt_micro", data=shapes, crop_size=100)
    with pytest.raises(cmt_dense.UserError, match="needs a config that trains with"):
        configured("retinanet_cmt_ti_small", data=shapes, crop_size=96)


def test_imagenet_weights_learn_more_slowly_than_the_shipped_ones(shapes):
    def factor(**flags):
        cfg = configured("light_det_cmt_micro", data=shapes, **flags).cfg
        return cfg.optim_wrapper.paramwise_cfg.get("backbone_lr_mult", 1)

    theirs = dict(arch="ti", pretrained="published")
    assert factor(**theirs) == factor(backbone="resnet18") < factor() < factor(pretrained="none")
    published.save(Path("theirs.pth"), published.weights("ti"))
    assert factor(arch="ti") == factor(arch="ti", pretrained="theirs.pth") == factor(**theirs)
    own = {"optim_wrapper.paramwise_cfg.backbone_lr_mult": 2}
    assert factor(**theirs, cfg_options=own) == factor(pretrained="none", cfg_options=own) == 2
