"""Runs BatchNorms in the native kernels, or folds them into convolutions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cmt_dense.compat.lone_values import BatchNorm
from cmt_dense.kernels import batch_norm
from cmt_dense.kernels.batch_norm import Norm
from cmt_dense.kernels.calling import takes, widened
from cmt_dense.models.layers import as_map, as_tokens, is_stock


def normalized(norm: Any, x: Tensor, with_gelu: bool = False) -> Tensor:
    """Returns norm(x) or norm(gelu(x)), by the native kernel where that applies."""
    if not (is_native(norm, x) and takes(wide := widened(x, norm.weight))):
        return norm(F.gelu(x) if with_gelu else x)
    out, statistics = batch_norm.native(as_tokens(wide), for_kernel(norm), with_gelu)
    track(norm, statistics, x)
    return as_map(out)


def is_native(norm: Any, x: Tensor) -> bool:
    """Whether the native kernels can stand in for `norm`, on a map with as many pixels as x."""
    if not is_stock(norm, BatchNorm, nn.BatchNorm2d, nn.SyncBatchNorm):
        return False
    if not norm.affine or norm.running_var is None or not norm.track_running_stats:
        return False
    is_special = isinstance(norm, nn.SyncBatchNorm) or norm.momentum is None or _pixels(x) == 1
    return not (norm.training and is_special)


def for_kernel(norm: Any) -> Norm:
    fixed = None if norm.training else torch.stack([norm.running_mean, norm.running_var])
    return Norm(norm.weight, norm.bias, fixed, norm.eps)


def track(norm: Any, statistics: Tensor, x: Tensor) -> None:
    if norm.training:
        norm.running_mean.lerp_(statistics[0], norm.momentum)
        norm.running_var.lerp_(statistics[1] * (_pixels(x) / (_pixels(x) - 1)), norm.momentum)
        if norm.num_batches_tracked is not None:
            norm.num_batches_tracked.add_(1)


def _pixels(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def is_fixed(norm: nn.Module) -> bool:
    """Whether, in eval mode, it only scales and shifts each channel."""
    return isinstance(norm, _BatchNorm) and norm.running_var is not None


def merge_norm_after(conv: Any, norm: nn.Module) -> None:
    scale, shift = scale_and_shift(norm)
    conv.bias.copy_(conv.bias * scale + shift)
    conv.weight.copy_(conv.weight * scale[:, None, None, None])


def merge_norm_before(norm: nn.Module, conv: Any) -> None:
    """Folds a norm into the convolution after it, which must have no padding.

    Padded zeros would not get the norm's shift.
    """
    scale, shift = scale_and_shift(norm)
    conv.bias.copy_(conv.bias + _precise(conv.weight).sum(dim=(2, 3)) @ shift)
    conv.weight.copy_(conv.weight * scale[:, None, None])


def scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    scale = torch.rsqrt(_precise(norm.running_var) + norm.eps)
    scale = scale * (norm.weight if norm.affine else 1)
    return scale, (norm.bias if norm.affine else 0) - norm.running_mean * scale


def _precise(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.device.type == "mps" else tensor.double()  # mps has no float64
