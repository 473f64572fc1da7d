"""Small parts that the blocks share.

Maps are [batch, channels, height, width] in channels-last memory throughout, so that viewing one
as a sequence of tokens costs no copy.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn import build_norm_layer
from torch import Tensor, nn

from cmt_dense.compat.lone_values import BatchNorm
from cmt_dense.kernels import depthwise, linear
from cmt_dense.kernels.calling import is_watched, takes, widened
from cmt_dense.kernels.sealed_convolution import by_channel

NormConfig = Mapping[str, Any]

_STRIP_ELEMENTS = 2**21
_LEAST_STRIP_ROWS = 8


def as_tokens(x: Tensor) -> Tensor:
    """Returns a view of a map as [batch, height, width, channels]."""
    return x.permute(0, 2, 3, 1)


def as_map(tokens: Tensor) -> Tensor:
    return tokens.permute(0, 3, 1, 2)


def is_stock(module: nn.Module, *kinds: type) -> bool:
    """Whether the module is exactly one of `kinds` and has no hooks, so a kernel may replace it."""
    return type(module) in kinds and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of a map."""

    def forward(self, x: Tensor) -> Tensor:
        return as_map(super().forward(as_tokens(x)))


def tolerant_norm(norm_cfg: NormConfig) -> dict[str, Any]:
    """Returns the settings, with our BatchNorm from `compat.lone_values` in place of PyTorch's."""
    settings = dict(norm_cfg)
    if settings.get("type") in ("BN", "BN2d"):
        settings["type"] = BatchNorm
    return settings


def build_norm(norm_cfg: NormConfig, channels: int) -> nn.Module:
    return build_norm_layer(tolerant_norm(norm_cfg), channels)[1]


class Pointwise(nn.Conv2d):
    """A 1×1 convolution."""

    bias: Tensor

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        if _is_compiled():  # a convolution would recompile for each size; see sealed_convolution.py
            return as_map(F.linear(as_tokens(x), self.weight.flatten(1), self.bias))
        # A dilation changes no arithmetic here, but keeps one thread off PyTorch's slow kernel.
        dilation = 2 if x.is_cpu and not is_traced() else 1
        return F.conv2d(x, self.weight, self.bias, dilation=dilation)


def mixed(layer: Any, tokens: Tensor) -> Tensor:
    """Applies a linear layer to `tokens`, by the native kernel where that applies."""
    if is_stock(layer, nn.Linear) and takes(wide := widened(tokens, layer.weight), layer.weight):
        return linear.native(wide, layer.weight, layer.bias)
    return layer(tokens)


class ByChannel(nn.Conv2d):
    """A depthwise convolution."""

    bias: Tensor

    def __init__(self, width: int, side: int, stride: int = 1, padding: int = 0) -> None:
        super().__init__(width, width, side, stride, padding, groups=width)

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        if x.is_cpu and torch.is_autocast_enabled("cpu") and weight.dtype == torch.float32:
            # In bfloat16, its backward pass takes a CPU twenty times as long.
            with torch.autocast("cpu", enabled=False):
                return self._conv_forward(x.float(), weight, bias)
        if _is_compiled():
            return by_channel(x, weight, bias, self.stride[0], int(self.padding[0]))
        return super()._conv_forward(x, weight, bias)


class Depthwise(ByChannel):
    """A depthwise 3×3 convolution, by default with a shortcut: x + conv(x)."""

    def __init__(self, width: int, has_shortcut: bool = True) -> None:
        super().__init__(width, 3, padding=1)
        self.has_shortcut = has_shortcut

    def forward(self, x: Tensor) -> Tensor:
        if takes(x, self.weight):
            return as_map(depthwise.native(as_tokens(x), self.beside_shortcut(), self.bias))
        if not self.has_shortcut:
            return super().forward(x)
        # Adding 1 to the kernel's centre gives the shortcut without a second pass over the map.
        kernel = self.weight + self._identity()
        kernel = kernel.view(self.groups, 1, 3, 3)  # ONNX must know the shape
        return self._conv_forward(x, kernel, self.bias)

    def beside_shortcut(self) -> Tensor:
        """Returns the weights for a native kernel, which always adds the shortcut."""
        return self.weight if self.has_shortcut else self.weight - self._identity()

    def _identity(self) -> Tensor:
        is_real = not (is_traced() or is_watched())
        return (_kept_centre if is_real else _centre)(self.weight.dtype, self.weight.device)


def _centre(dtype: torch.dtype, device: torch.device) -> Tensor:
    return F.pad(torch.ones(1, 1, dtype=dtype, device=device), (1, 1, 1, 1))


_kept_centre = cache(_centre)  # saves three kernel launches in each call on a GPU


def padded(images: Tensor, multiple: int) -> Tensor:
    """Pads images with zeros at the bottom and right, so that each side divides by `multiple`."""
    # In this form, the compiler can tell that the new sides are multiples.
    rows, columns = (
        (side + multiple - 1) // multiple * multiple - side for side in images.shape[2:]
    )
    return F.pad(images, (0, columns, 0, rows))


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _is_compiled() -> bool:
    return torch.compiler.is_compiling() and not torch.compiler.is_exporting()


def is_eager_cpu_inference(*inputs: Tensor) -> bool:
    """Whether the inputs are on a CPU, need no gradient and are not being traced.

    Only then is it worth looping over parts of a map. A trace would record the loop for one size.
    """
    needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    return inputs[0].is_cpu and not (needs_grad or is_traced())


def in_strips(
    layers: Callable[[Tensor], Tensor], x: Tensor, widest: int, halo: int, room: float = 1
) -> Tensor:
    """Returns layers(x), computed one strip of rows at a time.

    `layers` must keep x's shape, and read at most `halo` rows above and below each output row.
    Their intermediate maps, of up to `widest` channels, then stay in the cache and need no new
    pages. `room` scales the size of a strip.
    """
    batch, _, height, width = x.shape
    count = math.ceil(batch * height * width * widest / (room * _STRIP_ELEMENTS))
    step = max(math.ceil(height / count), _LEAST_STRIP_ROWS)
    if step >= height:
        return layers(x)
    output = torch.empty_like(x)
    for top in range(0, height, step):
        start = max(top - halo, 0)
        strip = layers(x[:, :, start : top + step + halo])
        output[:, :, top : top + step] = strip[:, :, top - start : top - start + step]
    return output
