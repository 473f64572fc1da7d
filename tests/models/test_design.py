"""`output_stride`, and the switches for the paper's ablations."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from cmt_dense import CMT, UserError
from cmt_dense.analysis.attention_maps import query_attention
from cmt_dense.analysis.speed.naive import NaiveCMT
from cmt_dense.inference.export.operators import trace
from cmt_dense.inference.onnx_model import open_session
from cmt_dense.models.backbone.dilation import ImageDropPath, shifted_copies
from tests.helpers import using_kernels
from tests.models.test_backbone import outputs_and_gradients, tiny
from tests.models.test_fuse import trained_like

OPTIONS = [
    dict(lpu=False),
    dict(ffn="plain"),
    dict(ffn="no_shortcut"),
    dict(position_bias=False),
    dict(position_bias=False, max_keys=4),
    dict(stem="patch"),
    dict(output_stride=8),
]
ALL_AT_ONCE = [
    dict(lpu=False, ffn="plain", position_bias=False, stem="patch", output_stride=16),
    dict(ffn="no_shortcut", position_bias=False, max_keys=4, output_stride=8),
]


@pytest.mark.parametrize(
    ("output_stride", "starts"), [(16, (0, 0, 0, 0)), (8, (0, 0, 0, 2))], ids=["16", "8"]
)
def test_a_dilated_map_holds_the_usual_one(output_stride, starts):
    usual, dilated = trained_like(), tiny(output_stride=output_stride).double().eval()
    dilated.load_state_dict(usual.state_dict())
    images = torch.randn(2, 3, 96, 64).double()
    strides = dilated.feature_info.reduction()
    assert strides == [min(stride, output_stride) for stride in (4, 8, 16, 32)]
    for fine, coarse, stride, start in zip(
        dilated(images), usual(images), strides, starts, strict=True
    ):
        assert fine.shape[2:] == (96 // stride, 64 // stride)
        step = fine.shape[2] // coarse.shape[2]
        assert_close(fine[..., start::step, start::step], coarse)
    assert dilated(images[..., :65, :33])[-1].shape[2:] == (
        64 // output_stride + 1,
        32 // output_stride + 1,
    )
    assert_close(*(query_attention(each, images[:1], (40, 70)) for each in (dilated, usual)))


def test_each_cell_of_a_dilated_map_lies_over_its_own_pixels():
    backbone = tiny(output_stride=8, lpu=False, ffn="plain", stem="patch").eval()
    for stage in backbone.stages:
        nn.init.zeros_(stage.blocks[0].lmhsa.proj.weight)  # so that a cell sees only its patch
        del stage.blocks[1:]
    images = torch.randn(1, 3, 128, 128, requires_grad=True)
    last = backbone(images)[-1]
    for row in range(4, 8):
        (grad,) = torch.autograd.grad(last[0, 0, row, 5], images, retain_graph=True)
        rows, columns = (grad[0].abs().sum(axes).nonzero()[:, 0] for axes in ((0, 2), (0, 1)))
        assert rows.tolist() == list(range(8 * row - 16, 8 * row + 16))
        assert columns.tolist() == list(range(24, 56))


def test_drop_path_treats_the_copies_of_an_image_alike():
    copies = shifted_copies(torch.ones(32, 1, 2, 2), is_backwards=False)
    kept = ImageDropPath(0.5, 4)(copies)[:, 0, 0, 0].view(32, 4) > 0
    assert 0 < kept.sum() < kept.numel()
    assert (kept == kept[:, :1]).all()


@pytest.mark.parametrize(
    "options", [dict(lpu=False), dict(position_bias=False), dict(ffn="no_shortcut")]
)
def test_an_ablation_is_the_whole_model_with_that_part_cancelled(options):
    ablated, whole = trained_like(**options), tiny().double().eval()
    state = {name: torch.zeros_like(x) for name, x in whole.state_dict().items()}
    state |= copy.deepcopy(ablated.state_dict())
    for name in state:
        if "ffn" in options and name.endswith("depthwise.weight"):
            state[name][:, :, 1, 1] -= 1
    whole.load_state_dict(state)
    images = torch.randn(2, 3, 70, 90).double()
    assert_close(ablated(images), NaiveCMT(whole)(images))


def test_the_plain_ffn_and_the_patch_stem_are_a_transformers():
    backbone = tiny(ffn="plain", stem="patch").eval()
    ffn = backbone.stages[0].blocks[0].irffn
    x = torch.randn(2, 6, 3, 5)
    assert_close(ffn(x).movedim(1, -1), ffn.project(F.gelu(ffn.expand(x.movedim(1, -1)))))
    before_blocks = [*backbone.stem.parameters(), *backbone.stages[0].downsample.parameters()]
    assert [tuple(each.shape) for each in before_blocks] == [(6, 3, 4, 4), (6,)]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_trains_and_fuses_alike_with_and_without_the_kernels(options):
    backbone, images = tiny(**options).train(), torch.randn(2, 3, 75, 100)
    with using_kernels("off"):
        trained = outputs_and_gradients(copy.deepcopy(backbone), images)
    found = outputs_and_gradients(backbone, images)
    ours, theirs = (torch.cat([x.flatten() for x in tree_leaves(y)]) for y in (found, trained))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()
    backbone = trained_like(**options).float()
    with using_kernels("off"):
        expected = backbone(images)
    backbone.fuse()
    with torch.no_grad():
        assert_close(backbone(images), expected, atol=1e-3, rtol=1e-3)
        with using_kernels("off"):
            assert_close(backbone(images), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("is_standard", [False, True])
@pytest.mark.parametrize("options", ALL_AT_ONCE, ids=["plain", "no shortcut"])
def test_they_export_to_onnx_at_any_size(options, is_standard):
    backbone = trained_like(out_indices=(3,), **options).float().fuse()
    axes = {"images": {2: "height", 3: "width"}}, {"map": {2: "rows", 3: "columns"}}
    graph = trace(backbone, torch.randn(1, 3, 70, 100), *axes, is_standard)
    images = torch.randn(1, 3, 130, 90)
    (found,) = open_session(graph.SerializeToString()).run(None, {"images": images.numpy()})
    assert_close(torch.from_numpy(found), backbone(images)[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("options", [dict(lpu=False), dict(ffn="no_shortcut")])
def test_an_ablation_refuses_the_weights_of_the_whole_model(options):
    with pytest.raises(UserError, match="An ablation needs its own weights"):
        CMT.from_pretrained("micro", **options)


@pytest.mark.parametrize("options", [dict(output_stride=4), dict(ffn="mlp"), dict(stem="none")])
def test_an_unknown_choice_is_named(options):
    with pytest.raises(UserError, match=f"{next(iter(options))} must be one of"):
        tiny(**options)
