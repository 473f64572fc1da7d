"""Importing cmt_dense is quick, and yet OpenMMLab finds it ready, whichever is imported first."""

import subprocess
import sys

import pytest

from tests.helpers import ROOT

READY = """
from mmengine.registry import MODELS
from mmengine.runner import CheckpointLoader
assert MODELS.get("CMT").__module__ == "cmt_dense.models.backbone.cmt"
assert CheckpointLoader._get_checkpoint_loader("a.pth").__module__ == "cmt_dense.compat.checkpoint"
import torch
backbone = MODELS.build(dict(type="CMT", arch="ti"))
backbone.init_weights()
backbone(torch.zeros(2, 3, 8, 8))
"""


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    "arguments",
    [
        ("-m", "cmt_dense", "--version"),
        ("-m", "cmt_dense", "benchmark", "--help"),
        (ROOT / "tools/train.py", "--help"),
    ],
)
def test_help_and_version_import_nothing_heavy(arguments):
    modules = imported_by(*arguments)
    assert "cmt_dense" in modules
    assert not modules & {"torch", "mmengine", "cv2", "numpy"}


@pytest.mark.parametrize("data", ["shapes", "masks", "cells"])
def test_check_imports_neither_pytorch_nor_openmmlab(data, request):
    modules = imported_by("-m", "cmt_dense", "check", request.getfixturevalue(data))
    assert "cv2" in modules
    assert not modules & {"torch", "mmengine", "mmcv", "mmdet", "mmseg"}


@pytest.mark.parametrize(
    "imports",
    ["cmt_dense", "mmengine, cmt_dense", "cmt_dense.compat.checkpoint"],
)
def test_the_backbone_and_the_safe_reader_work_without_mmdet_and_mmseg(imports):
    assert not imported_by("-c", f"import {imports}\n{READY}") & {"mmdet", "mmseg"}


def test_predicting_from_a_model_file_imports_no_label_reader_and_no_training():
    stored = ROOT / "tests/released/91acb4a"
    program = "import sys, cmt_dense.cli as cli; assert not cli.main(); print(*sys.modules)"
    words = ["predict", stored / "light/model.safetensors", stored / "data/deep/images"]
    modules = subprocess.check_output([sys.executable, "-c", program, *words], text=True).split()
    assert "cmt_dense.inference.predictor" in modules
    parts = ("data.formats", "data.labels", "runner", "training", "evaluation")
    assert not {f"cmt_dense.{part}" for part in parts} & {*modules}
