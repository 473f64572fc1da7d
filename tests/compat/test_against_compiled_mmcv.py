"""Our operators against mmcv's compiled ones. docs/openmmlab.md says how to run this."""

import sys
from types import SimpleNamespace

import pytest
import torch
from mmcv import _ext, ops
from torch.testing import assert_close

from cmt_dense.compat.ops import find_operator

pytestmark = pytest.mark.skipif(_ext.__file__.endswith(".py"), reason="needs a compiled mmcv")


@pytest.fixture
def compare(monkeypatch):
    def run(module, names, call, tolerance=0):
        expected = call()
        ours = SimpleNamespace(**{name: find_operator(name) for name in names})
        monkeypatch.setattr(sys.modules[f"mmcv.ops.{module}"], "ext_module", ours)
        assert_close(call(), expected, atol=tolerance, rtol=0)

    return run


@pytest.fixture
def boxes():
    corners = torch.rand(2000, 2) * 500 - 20
    return torch.cat([corners, corners + torch.rand(2000, 2) * 150], dim=1)


@pytest.mark.parametrize("offset", [0, 1])
def test_nms(compare, boxes, offset):
    scores = torch.rand(len(boxes))
    compare("nms", ["nms"], lambda: ops.nms(boxes, scores, 0.5, offset))


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
def test_soft_nms(compare, boxes, method, offset):
    scores = torch.rand(len(boxes))
    settings = dict(min_score=0.05, method=method, offset=offset)
    compare("nms", ["softnms"], lambda: ops.soft_nms(boxes, scores, **settings), 1e-6)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align(compare, boxes, samples, aligned):
    features = torch.randn(2, 8, 64, 64, requires_grad=True)
    rois = torch.cat([torch.randint(2, (200, 1)), boxes[:200]], dim=1)

    def call():
        pooled = ops.roi_align(features, rois, 7, 0.125, samples, "avg", aligned)
        return pooled, torch.autograd.grad(pooled.square().sum(), features)

    compare("roi_align", ["roi_align_forward", "roi_align_backward"], call)
