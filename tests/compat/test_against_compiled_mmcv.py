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


def with_gradients(function, *inputs):
    inputs = [each.double().requires_grad_() for each in inputs]
    output = function(*inputs)
    return output, torch.autograd.grad(output.square().sum(), inputs)


def test_nms_match(compare, boxes):
    dets = torch.cat([boxes, torch.randperm(len(boxes))[:, None]], dim=1)
    compare("nms", ["nms_match"], lambda: ops.nms_match(dets, 0.3))


GEOMETRIES = [(1, 1, 1, 1, 1), ((2, 1), (2, 1), (2, 1), 2, 4)]


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_deformable_convolution(compare, geometry):
    stride, _, _, groups, offset_groups = geometry
    x, weight = torch.randn(2, 8, 12, 9), torch.randn(6, 8 // groups, 3, 3)
    offsets = 3 * torch.randn(2, 18 * offset_groups, 12 if stride == 1 else 6, 9)
    names = [f"deform_conv_{end}" for end in ("forward", "backward_input", "backward_parameters")]

    def call():
        return with_gradients(lambda *t: ops.deform_conv2d(*t, *geometry), x, offsets, weight)

    compare("deform_conv", names, call, 1e-9)


@pytest.mark.parametrize("finer", [1, 2], ids=["usual", "as in DyHead"])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_modulated_deformable_convolution(compare, geometry, has_bias, finer):
    stride, _, _, groups, offset_groups = geometry
    grid = finer * (12 if stride == 1 else 6), finer * 9
    inputs = [torch.randn(2, 8, 12, 9), 3 * torch.randn(2, 18 * offset_groups, *grid)]
    inputs += [torch.rand(2, 9 * offset_groups, *grid), torch.randn(6, 8 // groups, 3, 3)]
    inputs += [torch.randn(6)] * has_bias

    def convolve(x, offsets, mask, weight, bias=None):
        return ops.modulated_deform_conv2d(x, offsets, mask, weight, bias, *geometry)

    names = ["modulated_deform_conv_forward", "modulated_deform_conv_backward"]
    compare("modulated_deform_conv", names, lambda: with_gradients(convolve, *inputs), 1e-9)


@pytest.mark.parametrize("kind", ["collect", "distribute"])
@pytest.mark.parametrize("size", [(9, 13), (4, 5)])
def test_psa_mask(compare, kind, size):
    x = torch.randn(2, size[0] * size[1], 5, 7, requires_grad=True)

    def call():
        output = ops.PSAMask(kind, size)(x)
        return output, torch.autograd.grad(output.square().sum(), x)

    compare("psa_mask", ["psamask_forward", "psamask_backward"], call)
