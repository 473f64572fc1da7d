"""`train --data DIR` chooses the rest, and the detectors that it chooses work everywhere."""

import shlex
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.registry import DATASETS

import cmt_dense
from cmt_dense.compat import checkpoint
from cmt_dense.data.patch import Patch
from cmt_dense.engine.options import planning
from cmt_dense.engine.options.setup import load_config
from cmt_dense.flags.commands import TrainOptions
from cmt_dense.tasks import task_of
from cmt_dense.tasks.building import build_model, in_scope
from tests import label_sets, published
from tests.cli.test_training_on_tiles import write_slides
from tests.helpers import (
    WIDTHS,
    cli,
    configured,
    last_weights,
    log_of,
    metrics_of,
    read,
    tiny_config,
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
        dict(boxes="rtmdet_cmt", shapes="rtmdet_ins", masks="transposed", cells="class")[kind]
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


def test_the_plan_follows_the_objects_and_the_time(monkeypatch):
    def plan(side, minutes):
        listed = label_sets.shots(200, size=(1600, 1200), objects=[("a", (8, 8, side, side))])
        label_sets.coco(None, f"{side}/train", listed, ["a"])
        label_sets.coco(None, f"{side}/val", listed[:1], ["a"])
        label_sets.photograph(str(side), listed[:1])
        setup = configured("rtmdet_cmt_n_small", data=str(side))
        return planning.plan_sizes(setup, TrainOptions(max_time=60 * minutes), 60 * minutes)

    monkeypatch.setattr(planning, "affordable_pixels", lambda backbone, seconds: 1e6 * seconds)
    large, small, hurried = plan(400, 120), plan(60, 120), plan(60, 20)
    assert [each["image_size"] for each in (large, small, hurried)] == [
        (256, 192),
        (640, 480),
        (352, 288),
    ]
    assert (large["batch_size"], hurried["batch_size"]) == (8, 4)


@pytest.mark.parametrize(
    ("data", "recipe"), [("shapes", "rtmdet_cmt_n_small"), ("cells", "classifier_cmt_ti_small")]
)
def test_the_length_fills_the_time_up_to_a_limit(data, recipe, request, monkeypatch):
    cfg = configured(
        recipe, data=request.getfixturevalue(data), arch="n", image_size=64, batch_size=2
    ).cfg
    monkeypatch.setattr(
        planning, "time", SimpleNamespace(perf_counter=count().__next__, monotonic=lambda: 0)
    )
    steps = -(-len(task_of(cfg).split_of(cfg, "train").files()) // 2)
    assert planning.plan_epochs(cfg, 20 * steps) == 25  # each step takes one tick of that clock
    assert planning.plan_epochs(cfg, 1e9) == max(300, round(3000 / steps))


def test_a_mosaics_labels_lie_on_its_pixels():
    cfg = configured(
        "rtmdet_ins_cmt_n_small", data=write_slides("data", 2), image_size=(192, 96)
    ).cfg
    cfg.train_dataloader.dataset.pipeline = cfg.train_dataloader.dataset.pipeline[:3]
    with in_scope(cfg):
        dataset = DATASETS.build(cfg.train_dataloader.dataset)
    np.random.seed(0)
    widths = []
    for sample in (dataset[0] for _ in range(20)):
        bright, masks, boxes = (
            sample["img"][..., 0] > 127,
            sample["gt_masks"].masks,
            sample["gt_bboxes"].numpy(),
        )
        assert bright.shape == (96, 192)
        assert (masks.any(axis=0) != bright).mean() < 0.015  # slivers have no mask
        np.testing.assert_allclose([Patch.of(mask).box for mask in masks], boxes, atol=1)
        widths += (boxes[:, 2] - boxes[:, 0]).tolist()
    assert max(widths) > 1.7 * 15 > 0.6 * 15 > np.percentile(widths, 15)


@pytest.mark.parametrize("recipe", ["rtmdet_cmt_n_small", "rtmdet_ins_cmt_n_small"])
def test_rtmdet_learns_predicts_on_tiles_and_exports(recipe, tmp_path):
    extra = f"model.update(neck=dict(in_channels={WIDTHS[1:]}))\n"
    extra += "model.update(test_cfg=dict(max_per_img=10, score_thr=0.0))\n"
    config = tiny_config(tmp_path, recipe, extra + "train_cfg = dict(val_interval=999)")
    data = write_slides("data", 2, (128, 64))
    run = cmt_dense.train(
        config, data=data, tile=64, epochs=30, batch_size=2, seed=0, work_dir="run"
    )
    assert run.metrics["coco/bbox_mAP_50"] > 0.3
    assert cmt_dense.export(run, "model.onnx").agreement.holds
    assert cmt_dense.evaluate(run, onnx="model.onnx") == pytest.approx(metrics_of(run), abs=0.02)
    assert cli("predict", cmt_dense.export(run, "model.safetensors").path, "data/val") == 0
    assert {("segmentation" in row) for row in read("predictions/predictions.json")} == {
        "ins" in recipe
    }
    assert cli("export", run.work_dir, "--out", "portable.onnx", "--portable") == 2 * (
        "ins" in recipe
    )


def test_our_mask_head_computes_mmdets_masks():
    from mmdet.models.dense_heads import RTMDetInsHead

    head = build_model(load_config("rtmdet_ins_cmt_n_small")).bbox_head
    priors = torch.tensor([[4.0, 12, 8, 8], [40, 8, 16, 16]])
    inputs = torch.randn(8, 5, 7), torch.randn(2, head.num_gen_params), priors
    expected = RTMDetInsHead._mask_predict_by_feat_single(head, *inputs)
    torch.testing.assert_close(head.mask_logits(*inputs), expected, atol=1e-4, rtol=1e-4)
