import copy

import pytest
import torch
from mmengine.runner.checkpoint import get_state_dict
from torch import nn
from torch.testing import assert_close

from cmt_dense import UserError
from cmt_dense.analysis.speed.naive import NaiveCMT
from tests.models.test_backbone import tiny


def trained_like(**options):
    """With norms far from the identity, whose shifts show at the borders."""
    backbone = tiny(**options).double().eval()
    for name, tensor in backbone.state_dict().items():
        if "norm" in name or "reduce.1" in name:
            tensor.copy_(torch.rand(tensor.shape) + (0.5 if name.endswith("var") else -0.3))
    return backbone


@pytest.mark.parametrize("norm_cfg", [None, dict(type="SyncBN"), dict(type="GN", num_groups=2)])
@pytest.mark.parametrize("size", [(1, 1), (161, 95)])
@pytest.mark.parametrize("sharing_blocks", [1, 99])
def test_a_fused_model_gives_the_same_maps_even_in_strips(
    norm_cfg, size, sharing_blocks, monkeypatch
):
    monkeypatch.setattr("cmt_dense.models.layers._STRIP_ELEMENTS", 1)
    monkeypatch.setattr("cmt_dense.models.backbone.attention._LEAST_SHARING_BLOCKS", sharing_blocks)
    backbone, images = trained_like(norm_cfg=norm_cfg), torch.randn(2, 3, *size).double()
    expected = NaiveCMT(backbone)(images)
    assert backbone.fuse().fuse() is backbone
    assert_close(backbone(images), expected)


@pytest.mark.parametrize("sharing_blocks", [1, 99])
def test_a_fused_model_runs_in_bfloat16(sharing_blocks, monkeypatch):
    monkeypatch.setattr("cmt_dense.models.backbone.attention._LEAST_SHARING_BLOCKS", sharing_blocks)
    backbone, images = trained_like().float().fuse(), torch.randn(1, 3, 96, 64)
    expected = backbone(images)
    with torch.autocast("cpu", torch.bfloat16):
        autocast = backbone(images)
    for maps in (autocast, backbone.bfloat16()(images.bfloat16())):
        for actual, exact in zip(maps, expected, strict=True):
            assert (actual - exact).norm() < 0.05 * exact.norm()


def test_fusing_leaves_only_the_norms_that_precede_padding_and_the_stems():
    names = [n for n, m in tiny().eval().fuse().named_modules() if isinstance(m, nn.BatchNorm2d)]
    assert {name.rpartition(".")[2] for name in names} == {"norm1", "norm2", "norm3", "expand_norm"}


def test_a_fused_model_neither_trains_nor_passes_for_a_checkpoint():
    with pytest.raises(UserError, match="call eval"):
        tiny().fuse()
    weights, host = tiny().state_dict(), copy.deepcopy(nn.Sequential(tiny().eval().fuse()))
    assert not any(parameter.requires_grad for parameter in host.parameters())
    with pytest.raises(UserError, match="cannot train"):
        host.train()
    for save in (nn.Module.state_dict, get_state_dict):
        with pytest.raises(UserError, match="cannot be saved"):
            save(host)
    with pytest.raises(UserError, match="cannot load"):
        host[0].load_state_dict(weights, strict=False)
