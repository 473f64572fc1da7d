"""`train --data DIR` chooses the rest."""

import shlex
import shutil
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import cmt_dense
from cmt_dense import shipped
from cmt_dense.compat import checkpoint
from cmt_dense.options.commands import TrainOptions
from cmt_dense.runner.time_budget import TimeBudget
from cmt_dense.tasks import task_of
from cmt_dense.training import plan as one_line
from cmt_dense.training import plan as planning
from cmt_dense.training import plan as start
from tests import label_sets, published
from tests.helpers import (
    ROOT,
    cli,
    configured,
    last_weights,
    log_of,
    read,
)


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
    assert "weights that ship with cmt-dense" in capsys.readouterr().out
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
    assert cmt_dense.train(pretrained="none", **flags).warnings == []


def test_the_authors_weights_are_taken_where_the_time_favours_them(offline, monkeypatch, capsys):
    def chosen(seconds):
        return start.choose_start(TrainOptions(), seconds)

    speeds = {"ti": start._PIXELS_TO_OVERTAKE / 100, "s": start._PIXELS_TO_OVERTAKE / 1000}
    monkeypatch.setattr(start, "affordable_pixels", lambda cmt, time: speeds[cmt["arch"]] * time)
    ours = {"arch": "micro", "pretrained": "shipped"}
    assert (chosen(99), offline) == (ours, [])
    assert chosen(101) == ours
    assert "there is time for CMT-Ti, but" in (errors := capsys.readouterr().err)
    assert "no route" in errors
    (cache := Path(torch.hub.get_dir(), "checkpoints")).mkdir(exist_ok=True)
    for file in ("cmt_tiny.pth", "cmt_small.pth"):
        published.save(cache / file, published.weights("ti"))
    assert [chosen(seconds)["arch"] for seconds in (99, 101, 1001)] == ["micro", "ti", "s"]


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
    monkeypatch.setattr(one_line, "plan_epochs", lambda cfg, deadline: 4)
    monkeypatch.setattr(TimeBudget, "stride", lambda self, steps_left, left_out: min(2, steps_left))
    monkeypatch.setattr(TimeBudget, "spare_share", lambda self, estimate: 0)
    flags = ("--pretrained", "none", "--max-time", "1h", "--work-dir", "run")
    assert cli("train", "--data", masks, *flags) == cli("test", "run") == 0
    assert "2 of 4 steps were left out" in log_of("run")
    assert "left out" not in "".join(capsys.readouterr())


def test_the_plan_follows_the_objects_and_the_time(monkeypatch):
    def plan(side, minutes, pretrained="none", scored=1):
        listed = label_sets.shots(200, size=(1600, 1200), objects=[("a", (8, 8, side, side))])
        label_sets.coco(None, f"{side}/train", listed, ["a"])
        label_sets.coco(None, f"{side}/val", listed[:scored], ["a"])
        label_sets.photograph(str(side), listed[:1])
        setup = configured("light_det_cmt_n_small", data=str(side))
        return planning.plan_sizes(setup, TrainOptions(pretrained=pretrained), 60 * minutes)

    monkeypatch.setattr(planning, "affordable_pixels", lambda backbone, seconds: 1e6 * seconds)
    large, small, hurried = plan(400, 120), plan(60, 120), plan(60, 30)
    assert [each["image_size"] for each in (large, small, hurried)] == [
        (256, 192),
        (640, 480),
        (352, 256),
    ]
    assert (large["batch_size"], hurried["batch_size"]) == (16, 8)

    # From trained weights, small objects are shown larger, in crops that cost no more.
    assert plan(60, 5, "shipped") == dict(image_size=(640, 480), crop_size=160, batch_size=8)
    assert plan(20, 5, "shipped")["image_size"] == (640, 480)
    assert plan(800, 5, "shipped") == dict(image_size=(256, 192), batch_size=8)
    assert plan(60, 0.01, "shipped", scored=20) == dict(image_size=(256, 192), batch_size=8)


def test_crops_have_the_size_that_was_asked_for(shapes):
    cfg = configured("light_det_cmt_micro", data=shapes, image_size=(640, 480), crop_size=96).cfg
    assert planning._training_set(cfg)[0]["inputs"].shape == (3, 96, 96)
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
    assert factor(**theirs, cfg_options={"optim_wrapper.paramwise_cfg.backbone_lr_mult": 2}) == 2


@pytest.mark.parametrize(
    ("data", "recipe"), [("shapes", "light_det_cmt_n_small"), ("cells", "classifier_cmt_ti_small")]
)
def test_the_length_fills_the_time_up_to_a_limit(data, recipe, request, monkeypatch):
    cfg = configured(
        recipe, data=request.getfixturevalue(data), arch="n", image_size=64, batch_size=2
    ).cfg
    monkeypatch.setattr(
        planning, "time", SimpleNamespace(perf_counter=count().__next__, monotonic=lambda: 0)
    )
    steps = -(-len(task_of(cfg).split_of(cfg, "train").files()) // 2)
    assert planning.plan_epochs(cfg, 20 * steps) == 22  # each step takes one tick of that clock
    assert planning.plan_epochs(cfg, 1e9) == max(300, round(3000 / steps))
