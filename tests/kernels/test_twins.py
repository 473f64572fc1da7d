"""Each native operator against its plain twin, which runs in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from cmt_dense.kernels import attention, batch_norm, depthwise, irffn, linear
from cmt_dense.kernels.batch_norm import Norm
from tests.helpers import using_threads
from tests.kernels.cases import (
    CASES,
    attention_inputs,
    depthwise_layer,
    irffn_inputs,
    leaf,
    norm_of,
    results,
)

pytestmark = pytest.mark.usefixtures("build")
seeded = settings(max_examples=20, deadline=None, derandomize=True, database=None)
maps = st.tuples(st.integers(1, 3), st.integers(2, 35), st.integers(2, 9), st.integers(1, 170))
threads = st.sampled_from([1, 3])


def assert_twins_agree(module, inputs, threads=1, tolerance=3e-5):
    expected = results(module.plain, inputs, torch.float64)
    with using_threads(threads):
        found, again = (results(module.native, inputs, torch.float32) for _ in range(2))
    assert_close(found, again, atol=0, rtol=0)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(
            ours.double(), theirs, atol=tolerance * (1 + theirs.abs().max().item()), rtol=0
        )


@seeded
@given(
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 130), st.integers(1, 3), st.integers(1, 80)),
    grid=st.tuples(st.integers(1, 9), st.integers(1, 14)),
    native=st.tuples(st.integers(1, 8), st.integers(1, 8)),
    threads=threads,
)
@example(sizes=(1, 97, 2, 46), grid=(7, 7), native=(5, 5), threads=3)
@example(sizes=(1, 48, 1, 52), grid=(8, 12), native=(6, 6), threads=1)
@example(sizes=(2, 49, 1, 64), grid=(1, 150), native=(1, 49), threads=3)
@example(sizes=(1, 1, 1, 76), grid=(1, 1), native=(8, 8), threads=3)
def test_attention(sizes, grid, native, threads):
    torch.manual_seed(0)
    assert_twins_agree(attention, attention_inputs(*sizes, grid, native), threads)


def test_attention_with_scores_far_beyond_the_range_of_exp():
    inputs = attention_inputs(1, 50, 2, 16, grid=(9, 13), spread=12)
    assert_twins_agree(attention, inputs, tolerance=5e-4)


@seeded
@given(shape=maps, is_live=st.booleans(), with_gelu=st.booleans(), threads=threads)
@example(shape=(3, 40, 41, 16), is_live=True, with_gelu=True, threads=3)
def test_batch_norm(shape, is_live, with_gelu, threads):
    torch.manual_seed(0)
    inputs = leaf(*shape, scale=2, mean=1), norm_of(shape[3], is_live), with_gelu
    assert_twins_agree(batch_norm, inputs, threads)


def test_a_large_mean_does_not_spoil_the_variance():
    x = torch.randn(4, 100, 100, 3) + 1e4
    statistics = batch_norm.native(x, norm_of(3, True), False)[1]
    assert_close(statistics[1], x.double().var((0, 1, 2), correction=0).float(), atol=1e-5, rtol=0)


def test_the_gelu_is_the_exact_one():
    x = torch.cat([torch.linspace(-20, 20, 40_001), torch.tensor([-1e30, 1e30, 1e-30])])
    x = x.view(1, 1, -1, 1).requires_grad_()
    identity = Norm(torch.ones(1), torch.zeros(1), torch.tensor([[0.0], [1.0]]), 0.0)
    found, exact = batch_norm.native(x, identity, True)[0], F.gelu(x.double())
    assert_close(found.double(), exact, atol=2e-7, rtol=1e-7)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, exact)), atol=1e-6, rtol=0)


@seeded
@given(
    sizes=st.tuples(st.integers(1, 300), st.integers(1, 300), st.integers(1, 300)),
    has_bias=st.booleans(),
    threads=threads,
)
@example(sizes=(1, 1, 1), has_bias=True, threads=3)
@example(sizes=(1601, 46, 165), has_bias=True, threads=3)
@example(sizes=(50, 662, 531), has_bias=True, threads=3)
def test_linear(sizes, has_bias, threads):
    torch.manual_seed(0)
    rows, inputs, outputs = sizes
    layer = leaf(outputs, inputs), leaf(outputs) if has_bias else None
    assert_twins_agree(linear, (leaf(rows, inputs), *layer), threads)


@seeded
@given(shape=maps, threads=threads)
@example(shape=(1, 1, 1, 1), threads=1)
@example(shape=(1, 33, 1, 46), threads=3)
def test_depthwise(shape, threads):
    torch.manual_seed(0)
    assert_twins_agree(depthwise, (leaf(*shape), *depthwise_layer(shape[3])), threads)


@seeded
@given(shape=maps, first_is_live=st.booleans(), second_is_live=st.booleans(), threads=threads)
@example(shape=(1, 1, 1, 331), first_is_live=False, second_is_live=False, threads=1)
@example(shape=(1, 33, 5, 165), first_is_live=True, second_is_live=True, threads=3)
@example(shape=(2, 6, 5, 1568), first_is_live=True, second_is_live=True, threads=3)
def test_irffn(shape, first_is_live, second_is_live, threads):
    torch.manual_seed(0)
    inputs = irffn_inputs(shape, first_is_live, second_is_live)
    assert_twins_agree(irffn, inputs, threads, tolerance=2e-4)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("case", CASES)
def test_a_value_that_is_not_finite_spreads_as_in_the_twin(case, bad):
    module, make = CASES[case]
    for spoiled in range(3 if module is attention else 1):
        inputs = make()
        inputs[spoiled].data[1, 3, 1, 4] = bad
        found, expected = (results(f, inputs, torch.float32) for f in (module.native, module.plain))
        assert not expected[0].isfinite().all()
        ours, theirs = (torch.where(x.isfinite(), x, math.nan) for x in (found[0], expected[0]))
        assert_close(ours, theirs, equal_nan=True, atol=1e-3, rtol=1e-3)
        assert all(x.isfinite().all() for x in found) == all(x.isfinite().all() for x in expected)


@pytest.mark.parametrize("case", CASES)
def test_the_layout_of_the_inputs_does_not_matter(case):
    module, make = CASES[case]
    inputs = make()
    strided = tree_map_only(torch.Tensor, lambda x: torch.stack([x, x], -1)[..., 0], inputs)
    assert_close(*(results(module.native, x, torch.float32) for x in (strided, inputs)))


@pytest.mark.parametrize("case", CASES)
def test_a_wrong_shape_or_type_is_refused(case):
    module, make = CASES[case]
    x, *others = make()
    with pytest.raises(ValueError, match="must have the shape"):
        module.native(x[..., 1:], *others)
    with pytest.raises(TypeError, match="take float32"):
        module.native(x.bfloat16(), *others)
