"""Lets BatchNorm take a batch with one value per channel, which PyTorch refuses in training.

One image gives such a batch in CMT's last stage if it is 32×32 or less, and at any size in the
pooled branch of PSPNet, UPerNet and DeepLab. Can go when PyTorch copes with it.
"""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def _forward(norm: _BatchNorm, input: Tensor) -> Tensor:
    if norm.training and norm.track_running_stats and input.numel() == norm.num_features:
        statistics = norm.running_mean, norm.running_var
        return F.batch_norm(input, *statistics, norm.weight, norm.bias, eps=norm.eps)
    return _BatchNorm.forward(norm, input)


class BatchNorm(nn.BatchNorm2d):
    """A BatchNorm2d that uses its running statistics for a batch with one value per channel."""

    forward = _forward


def tolerate_lone_values(model: nn.Module) -> None:
    """Lets the stock BatchNorms of `model` take a batch with one value per channel.

    SyncBatchNorm is left alone, since it also has the values of the other devices.
    """
    for norm in model.modules():
        if isinstance(norm, _BatchNorm) and type(norm).forward is _BatchNorm.forward:
            vars(norm)["forward"] = partial(_forward, norm)
