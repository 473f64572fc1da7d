"""The kernels inside a backbone, and under PyTorch's own tools."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from cmt_dense import CMT, UserError
from cmt_dense.kernels import library
from tests.helpers import TINY, using_kernels
from tests.kernels.cases import CASES, results
from tests.models.test_backbone import outputs_and_gradients, tiny
from tests.models.test_fuse import trained_like

pytestmark = pytest.mark.skipif(library.chosen().library is None, reason="needs the native kernels")
OURS = {f"cmt_dense::{name}" for name in ("biased_attention", "batch_norm", "depthwise", "irffn")}
OURS |= {"cmt_dense::linear"}


def operators_in(function, *arguments):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments)
    return {event.name for event in profile.events()}


def assert_near(found, expected):
    scale = max(x.abs().max() for x in tree_leaves(expected)).item()
    assert_close(found, expected, atol=1e-4 * scale, rtol=1e-3)


@pytest.mark.parametrize(
    "options",
    [{}, dict(norm_eval=True, max_keys=6), dict(bias_resize="flat", with_cp=True, frozen_stages=0)],
)
def test_a_training_step_is_that_of_the_plain_path(options):
    native, images = tiny(**options).train().requires_grad_(), torch.randn(2, 3, 75, 130)
    plain = copy.deepcopy(native)
    with using_kernels("off"):
        expected = outputs_and_gradients(plain, images)
    for ours, theirs in zip(outputs_and_gradients(native, images), expected, strict=True):
        assert_near(ours, theirs)
    assert_close(native.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-4)


def test_a_fused_model_in_strips_gives_the_plain_maps(monkeypatch):
    monkeypatch.setattr("cmt_dense.models.layers._STRIP_ELEMENTS", 1)
    backbone, images = trained_like(), torch.randn(2, 3, 161, 95)
    expected = backbone(images.double())
    with torch.inference_mode():
        assert_near([x.double() for x in backbone.float().fuse()(images)], list(expected))


def test_they_are_the_default_even_under_autocast():
    backbone, images = tiny(out_indices=(0,)), torch.randn(2, 3, 32, 32)
    assert operators_in(backbone, images) >= OURS
    with torch.autocast("cpu"):
        assert operators_in(backbone, images) >= OURS
    with using_kernels("off"):
        assert not operators_in(backbone, images) & OURS


@pytest.fixture(params=[False, True], ids=["slow bfloat16", "fast bfloat16"])
def has_bfloat16(request, monkeypatch):
    monkeypatch.setattr("cmt_dense.kernels.linear.has_fast_bfloat16", lambda: request.param)
    return request.param


@pytest.mark.parametrize("case", ["linear", "live irffn"])
def test_autocast_rounds_the_products_only_where_that_is_faster(case, has_bfloat16):
    module, make = CASES[case]
    inputs = make()
    exact = results(module.native, inputs, torch.float32)
    with torch.autocast("cpu"):
        found = results(module.native, inputs, torch.float32)
    assert torch.equal(found[0], exact[0]) != has_bfloat16
    for ours, theirs in zip(found, exact, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() <= 0.02 * has_bfloat16 * theirs.norm()


@pytest.mark.parametrize("options", [{}, dict(max_keys=6, with_cp=True)])
def test_a_step_under_autocast_stays_near_float32(options, has_bfloat16):
    backbone, images = CMT(TINY, **options).train(), torch.randn(4, 3, 96, 128)
    expected = outputs_and_gradients(copy.deepcopy(backbone), images)
    with torch.autocast("cpu"):
        found = outputs_and_gradients(backbone, images)
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = (torch.cat([x.flatten() for x in each]) for each in (ours, theirs))
        assert (ours - theirs).norm() < 0.1 * theirs.norm()


def test_weights_in_bfloat16_take_the_plain_path_under_autocast():
    with torch.autocast("cpu"):
        used = operators_in(tiny().bfloat16(), torch.randn(2, 3, 32, 32).bfloat16())
    assert not used & OURS


def test_a_hook_on_any_layer_sees_what_it_would_without_them():
    backbone, images = tiny(out_indices=(0,)).eval(), torch.randn(1, 3, 32, 64)
    for name, layer in backbone.stages[0].blocks[0].named_modules():
        seen = []
        with layer.register_forward_hook(lambda *io, to=seen: to.append(io[2])), torch.no_grad():
            backbone(images)
            with using_kernels("off"):
                backbone(images)
        assert seen, name
        assert_close(seen[: len(seen) // 2], seen[len(seen) // 2 :], atol=1e-4, rtol=1e-4, msg=name)


@pytest.mark.parametrize("case", ["attention", "linear", "depthwise", "live norm", "live irffn"])
def test_the_compiler_can_trace_each_operator_both_ways(case):
    module, make = CASES[case]
    inputs, found = make(), []
    leaves = [x for x in tree_leaves(inputs) if getattr(x, "requires_grad", False)]
    compiled = torch.compile(lambda *x: module.native(*x), backend="aot_eager", fullgraph=True)
    for function in (compiled, module.native):
        out = tree_leaves(function(*inputs))[0]
        found.append([out, *torch.autograd.grad(out.sin().sum(), leaves)])
    assert_close(*found)


def test_an_unknown_build_is_named():
    with using_kernels("sse"), pytest.raises(UserError, match="CMT_DENSE_KERNELS must be one of"):
        library.chosen()
