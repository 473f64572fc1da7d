"""CMT under stock detectors and segmenters, through our commands."""

import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cmt_dense import Predictor
from cmt_dense.compat.checkpoint import read_checkpoint
from tests.helpers import cli, logged_steps, metrics_of, read
from tests.plugin.stock import SWAPS, swapped

# The stock sizes are for GPUs. These settings only make the step cheap, or keep weak detections.
CHEAPER = {
    "faster_rcnn": ["train_cfg.rcnn.sampler.num=16", "test_cfg.rpn.max_per_img=20"],
    "cascade_mask_rcnn": [
        *(f"train_cfg.rcnn.{stage}.sampler.num=8" for stage in range(3)),
        "test_cfg.rpn.max_per_img=10",
        "test_cfg.rcnn.max_per_img=3",
    ],
    "dino": ["num_queries=30", "test_cfg.max_per_img=30", "dn_cfg.group_cfg.num_dn_queries=10"],
    "mask2former": ["train_cfg.num_points=100"],
    "semantic_mask2former": ["decode_head.train_cfg.num_points=100"],
    **{name: ["test_cfg.score_thr=0"] for name in ("fcos", "atss", "gfl")},
}


IN_CI = ("faster_rcnn", "fcos", "rtmdet", "dino", "mask2former", "deeplabv3plus", "segformer")


@pytest.mark.parametrize(
    "name", [n if n in IN_CI else pytest.param(n, marks=pytest.mark.full) for n in SWAPS]
)
def test_a_swapped_backbone_trains_evaluates_and_predicts(name, shapes, masks):
    base, changes = SWAPS[name]
    is_semantic = base.startswith("mmseg")
    settings = [f"model.{setting}" for setting in CHEAPER.get(name, [])]
    settings += ["train_dataloader.dataset.indices=2", "default_hooks.logger.interval=1"]
    for loader in ("train_dataloader", "val_dataloader", "test_dataloader"):
        settings += [f"{loader}.num_workers=0", f"{loader}.persistent_workers=False"]
    settings += ["val_evaluator.outfile_prefix=trained"] * (not is_semantic)
    size = (256, 64) if is_semantic else (96, 96) if name == "rtmdet" else (160, 96)
    flags = ["--data", masks if is_semantic else shapes, "--image-size", *size, "--seed", 0]
    flags += ["--epochs", 1, "--batch-size", 2, "--work-dir", "run", "--cfg-options", *settings]
    assert cli("train", swapped(base, changes), *flags) == 0

    (step,) = logged_steps("run")
    assert 0 < step["loss"] < math.inf
    states = read_checkpoint("run/epoch_1.pth")["optimizer"]["state"].values()
    momenta = [state.get("exp_avg", state.get("momentum_buffer")) for state in states]
    (stem,) = (momentum for momentum in momenta if momentum.shape == (4, 3, 3, 3))
    assert stem.abs().sum() > 0  # the gradient reached the backbone's first layer

    assert cli("test", "run", "--out", "out" if is_semantic else "out.pkl") == 0
    assert metrics_of("run/test") == pytest.approx(metrics_of("run"), abs=1e-4)
    if is_semantic:
        assert "mIoU" in metrics_of("run")
        predictions = [np.array(Image.open(path)) for path in Path("out").glob("*.png")]
        assert [(mask.shape, mask.max() <= 3) for mask in predictions] == [((64, 64), True)] * 3
    else:
        assert "coco/bbox_mAP" in metrics_of("run")
        found = [row["pred_instances"] for row in pickle.loads(Path("out.pkl").read_bytes())]
        assert len(found) == 3
        assert all(len(row["bboxes"]) and row["bboxes"].isfinite().all() for row in found)
        assert all(("masks" in row) == ("mask" in name) for row in found)
        # The figures above may all be zero.
        tested = sorted(score for row in found for score in row["scores"].tolist())
        trained = sorted(row["score"] for row in read("trained.bbox.json"))
        assert tested == pytest.approx(trained, abs=1e-4)

    # From the one file, so that this also shows that the file's list of parts is enough.
    assert cli("export", "run", "--out", "model.safetensors") == 0
    images = masks / "images/val" if is_semantic else shapes / "val"
    assert cli("predict", "model.safetensors", images, "--out", "found", "--no-pictures") == 0
    if is_semantic:
        for path in Path("out").glob("*.png"):
            assert np.equal(Image.open(path), Image.open(f"found/masks/{path.name}")).mean() > 0.99
    else:
        scores = sorted(row["score"] for row in read("found/predictions.json"))
        assert scores == pytest.approx(tested, abs=1e-5)
    if name == "faster_rcnn":
        assert cli("export", "model.safetensors", "--out", "model.onnx", "--images", images) == 0
        found, expected = (
            Predictor(f"model.{end}")(images / "0001.png") for end in ("onnx", "safetensors")
        )
        assert len(found) == len(expected) > 0
        np.testing.assert_allclose(found.scores, expected.scores, atol=1e-2)
