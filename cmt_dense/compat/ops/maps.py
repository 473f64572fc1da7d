"""Operators that rearrange feature maps: CARAFE, masked convolution and PSANet's mask."""

from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cmt_dense.compat.ops.gradients import fill_gradients, precise

_COLLECT = 0


def carafe_forward(
    features: Tensor,
    kernels: Tensor,
    kept_features: Tensor,
    spare_output: Tensor,
    spare_kernels: Tensor,
    output: Tensor,
    **settings: Any,
) -> None:
    kept_features.copy_(features)  # the backward pass gets this in place of the features
    output.copy_(_carafe(precise(features), precise(kernels), **settings))


def carafe_backward(
    grad_output: Tensor, features: Tensor, kernels: Tensor, *buffers: Tensor, **settings: Any
) -> None:
    """The last two buffers take the gradients of the features and the kernels."""
    fill_gradients(partial(_carafe, **settings), (features, kernels), grad_output, buffers[-2:])


def _carafe(
    features: Tensor, kernels: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> Tensor:
    """Enlarges a map. Each new pixel has its own kernel over the old pixels around it."""
    batch, channels, height, width = features.shape
    padded = F.pad(features, [kernel_size // 2] * 4).unflatten(1, (group_size, -1))
    kernels = kernels.reshape(batch, group_size, 1, -1, height, scale_factor, width, scale_factor)
    # One tap at a time, since unfolding the map would take 25 times its memory.
    taps = zip(product(range(kernel_size), repeat=2), kernels.unbind(3), strict=True)
    output: Any = 0
    for (top, left), tap in taps:
        output = output + padded[..., top : top + height, None, left : left + width, None] * tap
    return output.reshape(batch, channels, height * scale_factor, width * scale_factor)


def masked_columns(
    features: Tensor,
    rows: Tensor,
    columns: Tensor,
    output: Tensor,
    kernel_h: int,
    kernel_w: int,
    pad_h: int,
    pad_w: int,
) -> None:
    """Writes the window around each chosen pixel into a column of `output`."""
    padded = F.pad(features[0], (pad_w, pad_w, pad_h, pad_h))
    windows = padded.unfold(1, kernel_h, 1).unfold(2, kernel_w, 1)[:, rows, columns]
    output.copy_(windows.movedim(1, -1).flatten(0, 2))


def masked_pixels(values: Tensor, rows: Tensor, columns: Tensor, output: Tensor, **_: int) -> None:
    output[0][:, rows, columns] = values.to(output.dtype)


def psa_mask_forward(x: Tensor, output: Tensor, **settings: Any) -> None:
    output.copy_(_psa_mask(x, **settings))


def psa_mask_backward(grad_output: Tensor, grad_x: Tensor, **settings: Any) -> None:
    # The operator is linear, so its gradient is the same at any input.
    fill_gradients(partial(_psa_mask, **settings), [grad_x], grad_output, [grad_x])


def _psa_mask(x: Tensor, psa_type: int, h_mask: int, w_mask: int, **_: int) -> Tensor:
    """Turns each pixel's weights by relative position into weights by absolute position."""
    height, width = x.shape[2:]
    rows, columns = (torch.arange(side, device=x.device) for side in (height, width))
    # These broadcast to [other row, other column, own row, own column].
    down = (rows[:, None] - rows + (h_mask - 1) // 2)[:, None, :, None]
    across = (columns[:, None] - columns + (w_mask - 1) // 2)[:, None]
    is_within = (down >= 0) & (down < h_mask) & (across >= 0) & (across < w_mask)
    channels = ((down * w_mask + across) * is_within).flatten(0, 1)
    weights = x.gather(1, channels.expand(len(x), -1, -1, -1)) * is_within.flatten(0, 1)
    return weights if psa_type == _COLLECT else weights.flatten(2).mT.reshape(weights.shape)
