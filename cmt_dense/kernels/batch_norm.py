"""BatchNorm of a map [batch, height, width, channels], with an optional GELU before it."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from cmt_dense.kernels.calling import call, operator, require_shapes


class Norm(NamedTuple):
    gain: Tensor
    shift: Tensor
    fixed: Tensor | None  # [2, channels]: the mean and the variance, or None to use the batch's
    epsilon: float


def plain(x: Tensor, norm: Norm, with_gelu: bool) -> tuple[Tensor, Tensor]:
    """Returns the normalised map and the mean and variance that were used, as `native` does."""
    x = F.gelu(x) if with_gelu else x
    live = torch.stack([x.mean((0, 1, 2)), x.var((0, 1, 2), correction=0)])
    mean, variance = statistics = live if norm.fixed is None else norm.fixed
    normalized = (x - mean) * (variance + norm.epsilon).rsqrt()
    return normalized * norm.gain + norm.shift, statistics.detach()


def native(x: Tensor, norm: Norm, with_gelu: bool) -> tuple[Tensor, Tensor]:
    return batch_norm(x, *norm, with_gelu)


def empty_statistics(x: Tensor) -> Tensor:
    return x.new_empty(2, x.shape[3])


def statistics_for(x: Tensor, fixed: Tensor | None) -> Tensor:
    """Returns a copy of the fixed statistics, or an empty array for the library to fill."""
    return empty_statistics(x) if fixed is None else fixed.clone().contiguous()


def norm_arguments(
    x: Tensor, gain: Tensor, shift: Tensor, statistics: Tensor, is_live: bool, epsilon: float
) -> tuple[Any, ...]:
    _, _, _, channels = x.shape
    require_shapes(
        "BatchNorm",
        x=(x, x.shape),
        gain=(gain, (channels,)),
        shift=(shift, (channels,)),
        statistics=(statistics, (2, channels)),
    )
    return gain.contiguous(), shift.contiguous(), statistics, is_live, epsilon


@operator(lambda x, *_: (x.new_empty(x.shape), empty_statistics(x)))
def batch_norm(
    x: Tensor, gain: Tensor, shift: Tensor, fixed: Tensor | None, epsilon: float, with_gelu: bool
) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape)
    statistics = statistics_for(x, fixed)
    norm = norm_arguments(x, gain, shift, statistics, fixed is None, epsilon)
    call("batch_norm", *_pixels(x), with_gelu, *norm, out)
    return out, statistics


def _gradients(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    d_x, d_gain, d_shift = (x.new_empty(x.shape) for x in inputs[:3])
    return d_x, d_gain, d_shift


@operator(_gradients)
def batch_norm_backward(
    x: Tensor,
    gain: Tensor,
    shift: Tensor,
    statistics: Tensor,
    is_live: bool,
    epsilon: float,
    with_gelu: bool,
    gradient: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    norm = norm_arguments(x, gain, shift, statistics, is_live, epsilon)
    require_shapes("BatchNorm", gradient=(gradient, x.shape))
    results = _gradients(x, gain, shift)
    call("batch_norm_backward", *_pixels(x), with_gelu, *norm, gradient.contiguous(), *results)
    return results


def _pixels(x: Tensor) -> tuple[Tensor, int, int]:
    return x.contiguous(), x.shape[:3].numel(), x.shape[3]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, gain, shift, fixed, epsilon, with_gelu = inputs
    ctx.save_for_backward(x, gain, shift, output[1])
    ctx.settings = fixed is None, epsilon, with_gelu
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


@once_differentiable
def _backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *batch_norm_backward(*ctx.saved_tensors, *ctx.settings, gradient), None, None, None


batch_norm.register_autograd(_backward, _keep)
