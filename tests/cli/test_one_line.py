"""`train --data DIR` chooses the rest."""

import shlex
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from cmt_dense.compat import checkpoint
from cmt_dense.engine import one_line
from cmt_dense.engine.loop.time_budget import TimeBudget
from cmt_dense.engine.options import planning
from cmt_dense.flags.commands import TrainOptions
from cmt_dense.tasks import task_of
from tests import label_sets, published
from tests.helpers import (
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


def test_it_starts_from_the_published_weights_or_gives_the_two_ways_on(masks, monkeypatch, capsys):
    def unreachable(url, *args, **options):
        raise OSError("no route")

    monkeypatch.setattr(checkpoint.torch.hub, "download_url_to_file", unreachable)
    words = ("train", "--data", masks, "--epochs", 1, "--work-dir", "run")
    assert cli(*words) == 2
    assert (
        "--pretrained FILE, or train from scratch with --pretrained none" in capsys.readouterr().err
    )
    assert not Path("run").exists()
    (cache := Path(torch.hub.get_dir(), "checkpoints")).mkdir(exist_ok=True)
    published.save(cache / "cmt_tiny.pth", published.weights("ti"))
    assert cli(*words) == 0
    assert "CMT-Ti (arch='ti') tensors from https://" in log_of("run")
    keys = read("run/run.json")["config"]["optim_wrapper"]["paramwise_cfg"]["custom_keys"]
    assert keys["backbone"] == {"lr_mult": 0.25}


def test_steps_that_the_plan_had_to_spare_bring_no_warning(masks, monkeypatch, capsys):
    monkeypatch.setattr(one_line, "plan_epochs", lambda cfg, deadline: 4)
    monkeypatch.setattr(TimeBudget, "stride", lambda self, steps_left, left_out: min(2, steps_left))
    monkeypatch.setattr(TimeBudget, "spare_share", lambda self, estimate: 0)
    flags = ("--pretrained", "none", "--max-time", "1h", "--work-dir", "run")
    assert cli("train", "--data", masks, *flags) == cli("test", "run") == 0
    assert "2 of 4 steps were left out" in log_of("run")
    assert "left out" not in "".join(capsys.readouterr())


def test_the_plan_follows_the_objects_and_the_time(monkeypatch):
    def plan(side, minutes):
        listed = label_sets.shots(200, size=(1600, 1200), objects=[("a", (8, 8, side, side))])
        label_sets.coco(None, f"{side}/train", listed, ["a"])
        label_sets.coco(None, f"{side}/val", listed[:1], ["a"])
        label_sets.photograph(str(side), listed[:1])
        setup = configured("light_det_cmt_n_small", data=str(side))
        return planning.plan_sizes(setup, TrainOptions(max_time=60 * minutes), 60 * minutes)

    monkeypatch.setattr(planning, "affordable_pixels", lambda backbone, seconds: 1e6 * seconds)
    large, small, hurried = plan(400, 120), plan(60, 120), plan(60, 30)
    assert [each["image_size"] for each in (large, small, hurried)] == [
        (256, 192),
        (640, 480),
        (352, 256),
    ]
    assert (large["batch_size"], hurried["batch_size"]) == (16, 8)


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
