"""The IRFFN after its first layer: GELU, norm, depthwise, GELU, norm and the projection.

Maps are [batch, height, width, channels]. The projection is part of the operator so that its wide
input need not be stored: the backward pass recomputes it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from cmt_dense.kernels import batch_norm, depthwise
from cmt_dense.kernels.batch_norm import Norm, empty_statistics, norm_arguments, statistics_for
from cmt_dense.kernels.calling import call, operator, require_shapes
from cmt_dense.kernels.depthwise import TAPS, depthwise_arguments, kernel_and_bias
from cmt_dense.kernels.linear import affine, as_factor, is_rounded, product

Layer = tuple[Tensor, Tensor]  # a weight and a bias
Results = tuple[Tensor, Tensor, Tensor]  # the map, and the statistics that each norm used


def plain(x: Tensor, first: Norm, middle: Layer, second: Norm, projection: Layer) -> Results:
    x, first_statistics = batch_norm.plain(x, first, with_gelu=True)
    x, second_statistics = batch_norm.plain(depthwise.plain(x, *middle), second, with_gelu=True)
    return F.linear(x, *projection), first_statistics, second_statistics


def native(x: Tensor, first: Norm, middle: Layer, second: Norm, projection: Layer) -> Results:
    return irffn(x, *middle, *projection, *first, *second, is_rounded())


def _results(x: Tensor, kernel: Tensor, bias: Tensor, weight: Tensor, *others: Any) -> Results:
    return x.new_empty(*x.shape[:3], weight.shape[0]), empty_statistics(x), empty_statistics(x)


@operator(_results)
def irffn(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor,
    weight: Tensor,
    last_bias: Tensor,
    gain1: Tensor,
    shift1: Tensor,
    fixed1: Tensor | None,
    epsilon1: float,
    gain2: Tensor,
    shift2: Tensor,
    fixed2: Tensor | None,
    epsilon2: float,
    rounded: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    statistics1 = statistics_for(x, fixed1)
    statistics2 = statistics_for(x, fixed2)
    first = norm_arguments(x, gain1, shift1, statistics1, fixed1 is None, epsilon1)
    second = norm_arguments(x, gain2, shift2, statistics2, fixed2 is None, epsilon2)
    wide = x.new_empty(x.shape)
    call("middle", *depthwise_arguments(x, kernel, bias), *first, *second, wide)
    return affine(wide, weight, last_bias, rounded), statistics1, statistics2


@operator(lambda tensors, *_: [x.new_empty(x.shape) for x in tensors])
def irffn_backward(
    tensors: list[Tensor],
    statistics: list[Tensor],
    are_live: list[bool],
    epsilons: list[float],
    rounded: bool,
    gradient: Tensor,
) -> list[Tensor]:
    """Returns the gradient of each of `tensors`."""
    x, kernel, bias, weight, _, gain1, shift1, gain2, shift2 = tensors
    require_shapes("IRFFN", weight=(weight, (gradient.shape[3], x.shape[3])))
    require_shapes("IRFFN", gradient=(gradient, (*x.shape[:3], len(weight))))
    layer = depthwise_arguments(x, kernel, bias)

    def norm(number: int, gain: Tensor, shift: Tensor, is_live: bool) -> tuple[Any, ...]:
        return norm_arguments(x, gain, shift, statistics[number], is_live, epsilons[number])

    # Recompute the wide map without the second norm's gain and shift. One matrix product then
    # gives their gradients and the projection weight's.
    unscaled = norm(1, torch.ones_like(gain2), torch.zeros_like(shift2), False)
    call("middle", *layer, *norm(0, gain1, shift1, False), *unscaled, wide := x.new_empty(x.shape))
    exact = as_factor(gradient, False)
    rows = as_factor(exact, rounded)
    by_unscaled = product(rows.T, as_factor(wide, rounded))
    d_last_bias = exact.sum(0)
    d_gain2 = (by_unscaled * weight).sum(0)
    d_shift2 = (d_last_bias[:, None] * weight).sum(0)  # autocast would narrow a product
    d_weight = by_unscaled.mul_(gain2).addr_(d_last_bias, shift2)

    norms = *norm(0, gain1, shift1, are_live[0]), *norm(1, gain2, shift2, are_live[1])
    d_taps = x.new_empty(TAPS, x.shape[3])
    d_first = [x.new_empty(x.shape[3]) for _ in range(2)]
    d_x = wide  # reused, since it is no longer needed and its pages are already mapped
    d_wide = product(rows, as_factor(weight, rounded))
    call("middle_backward", *layer, *norms, d_wide, d_gain2, d_shift2, d_x, d_taps, *d_first)
    return [d_x, *kernel_and_bias(d_taps), d_weight, d_last_bias, *d_first, d_gain2, d_shift2]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    norms = Norm(*inputs[5:9]), Norm(*inputs[9:13])
    ctx.save_for_backward(*inputs[:5], *norms[0][:2], *norms[1][:2], *output[1:])
    are_live = [norm.fixed is None for norm in norms]
    ctx.settings = are_live, [norm.epsilon for norm in norms], inputs[13]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


@once_differentiable
def _backward(ctx: Any, gradient: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    *tensors, statistics1, statistics2 = ctx.saved_tensors
    found = irffn_backward(tensors, [statistics1, statistics2], *ctx.settings, gradient)
    return *found[:7], None, None, *found[7:], None, None, None


irffn.register_autograd(_backward, _keep)
