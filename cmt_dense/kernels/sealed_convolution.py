"""A depthwise convolution, wrapped as an operator that is opaque to torch.compile.

In PyTorch 2.14, Inductor fixes the map's size when it lowers a convolution's backward pass, so a
block would be compiled again for every size of image. Remove this once it does not.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cmt_dense.kernels.calling import ANY_DEVICE, operator


def by_channel(x: Tensor, kernel: Tensor, bias: Tensor, step: int, pad: int) -> Tensor:
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x = x.to(dtype)
        kernel = kernel.to(dtype)
        bias = bias.to(dtype)
    return _sealed(x, kernel, bias, step, pad)


def convolve_by_channel(x: Tensor, kernel: Tensor, bias: Tensor, step: int, pad: int) -> Tensor:
    out = F.conv2d(x, kernel, bias, step, pad, groups=kernel.shape[0])
    return out.contiguous(memory_format=torch.channels_last)


def _empty_gradients(d_out: Tensor, x: Tensor, kernel: Tensor, *_: int) -> list[Tensor]:
    d_x = torch.empty_like(x, memory_format=torch.channels_last)
    return [d_x, kernel.new_empty(kernel.shape), kernel.new_empty(kernel.shape[0])]


@operator(_empty_gradients, ANY_DEVICE)
def convolve_by_channel_backward(
    d_out: Tensor, x: Tensor, kernel: Tensor, step: int, pad: int
) -> list[Tensor]:
    settings = [step] * 2, [pad] * 2, [1, 1], False, [0, 0], len(kernel), [True] * 3
    found = torch.ops.aten.convolution_backward(d_out, x, kernel, [len(kernel)], *settings)
    return [found[0].contiguous(memory_format=torch.channels_last), found[1].contiguous(), found[2]]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[3:]


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return *convolve_by_channel_backward(d_out, *ctx.saved_tensors, *ctx.settings), None, None


# The convolution is its own shape function, since it also runs on the compiler's fake tensors.
_sealed = operator(convolve_by_channel, ANY_DEVICE)(convolve_by_channel)
_sealed.register_autograd(_backward, _keep)
