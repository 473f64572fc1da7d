"""Folds fixed BatchNorms into the convolutions beside them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def is_fixed(norm: nn.Module) -> bool:
    """Whether, in eval mode, it only scales and shifts each channel."""
    return isinstance(norm, _BatchNorm) and norm.running_var is not None


def merge_norm_after(conv: Any, norm: nn.Module) -> None:
    scale, shift = scale_and_shift(norm)
    conv.bias.copy_(conv.bias * scale + shift)
    conv.weight.copy_(conv.weight * scale[:, None, None, None])


def merge_norm_before(norm: nn.Module, conv: Any) -> None:
    """Only for a convolution without padding, whose zeros would miss the shift."""
    scale, shift = scale_and_shift(norm)
    conv.bias.copy_(conv.bias + _precise(conv.weight).sum(dim=(2, 3)) @ shift)
    conv.weight.copy_(conv.weight * scale[:, None, None])


def scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    scale = torch.rsqrt(_precise(norm.running_var) + norm.eps)
    scale = scale * (norm.weight if norm.affine else 1)
    return scale, (norm.bias if norm.affine else 0) - norm.running_mean * scale


def _precise(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.device.type == "mps" else tensor.double()  # mps has no float64
