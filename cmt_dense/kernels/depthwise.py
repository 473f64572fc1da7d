"""A depthwise 3×3 convolution plus its input, for a map [batch, height, width, channels]."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from cmt_dense.kernels.calling import call, operator, require_shapes

TAPS = 10  # rows of the library's gradient: nine for the 3×3 kernel, and one for the bias


def plain(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    convolved = F.conv2d(x.permute(0, 3, 1, 2), kernel, bias, padding=1, groups=len(kernel))
    return x + convolved.permute(0, 2, 3, 1)


def depthwise_arguments(x: Tensor, kernel: Tensor, bias: Tensor) -> tuple[Any, ...]:
    _, _, _, channels = x.shape
    require_shapes(
        "depthwise", x=(x, x.shape), kernel=(kernel, (channels, 1, 3, 3)), bias=(bias, (channels,))
    )
    return x.contiguous(), *x.shape, kernel.contiguous(), bias.contiguous()


def kernel_and_bias(taps: Tensor) -> tuple[Tensor, Tensor]:
    kernel = taps.new_empty(taps.shape[1], 1, 3, 3)
    kernel.view(-1, 9).copy_(taps[:9].T)
    return kernel, taps[9].clone()


@operator(lambda x, *_: x.new_empty(x.shape))
def depthwise(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    call("depthwise", *depthwise_arguments(x, kernel, bias), out := x.new_empty(x.shape))
    return out


@operator(lambda *inputs: tuple(x.new_empty(x.shape) for x in inputs[:3]))
def depthwise_backward(
    x: Tensor, kernel: Tensor, bias: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    layer = depthwise_arguments(x, kernel, bias)
    require_shapes("depthwise", gradient=(gradient, x.shape))
    d_x = x.new_empty(x.shape)
    d_taps = x.new_empty(TAPS, x.shape[3])
    call("depthwise_backward", *layer, gradient.contiguous(), d_x, d_taps)
    return d_x, *kernel_and_bias(d_taps)


native = depthwise
depthwise.register_autograd(
    once_differentiable(lambda ctx, gradient: depthwise_backward(*ctx.saved_tensors, gradient)),
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
