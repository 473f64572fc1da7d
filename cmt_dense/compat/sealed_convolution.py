"""A convolution of each channel by itself, which torch.compile calls and does not look into.

In PyTorch 2.14, Inductor fixes the map's size when it lowers a convolution's backward pass, so a
block would be compiled again for every size of image. Remove this once it does not.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_OPERATORS = torch.library.Library("cmt_dense", "FRAGMENT")
_OPERATORS.define("by_channel(Tensor x, Tensor kernel, Tensor bias, int step, int pad) -> Tensor")
_OPERATORS.define(
    "by_channel_backward(Tensor d_out, Tensor x, Tensor kernel, int step, int pad) -> Tensor[]"
)


def by_channel(x: Tensor, kernel: Tensor, bias: Tensor, step: int, pad: int) -> Tensor:
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, kernel, bias = x.to(dtype), kernel.to(dtype), bias.to(dtype)
    return torch.ops.cmt_dense.by_channel(x, kernel, bias, step, pad)


def _forward(x: Tensor, kernel: Tensor, bias: Tensor, step: int, pad: int) -> Tensor:
    out = F.conv2d(x, kernel, bias, step, pad, groups=kernel.shape[0])
    return out.contiguous(memory_format=torch.channels_last)


def _gradients(d_out: Tensor, x: Tensor, kernel: Tensor, step: int, pad: int) -> list[Tensor]:
    settings = [step] * 2, [pad] * 2, [1, 1], False, [0, 0], len(kernel), [True] * 3
    found = torch.ops.aten.convolution_backward(d_out, x, kernel, [len(kernel)], *settings)
    return [found[0].contiguous(memory_format=torch.channels_last), found[1].contiguous(), found[2]]


def _empty_gradients(d_out: Tensor, x: Tensor, kernel: Tensor, *_: int) -> list[Tensor]:
    d_x = torch.empty_like(x, memory_format=torch.channels_last)
    return [d_x, kernel.new_empty(kernel.shape), kernel.new_empty(kernel.shape[0])]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[3:]


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    found = torch.ops.cmt_dense.by_channel_backward(d_out, *ctx.saved_tensors, *ctx.settings)
    return *found, None, None


_OPERATORS.impl("by_channel", _forward, "CompositeExplicitAutograd")
_OPERATORS.impl("by_channel_backward", _gradients, "CompositeExplicitAutograd")
torch.library.register_fake("cmt_dense::by_channel", _forward, lib=_OPERATORS)
torch.library.register_fake("cmt_dense::by_channel_backward", _empty_gradients, lib=_OPERATORS)
torch.library.register_autograd("cmt_dense::by_channel", _backward, setup_context=_keep)
