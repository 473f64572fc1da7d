"""Small parts that the blocks share.

Maps are [batch, channels, height, width] in channels-last memory throughout, so that viewing one
as a sequence of tokens costs no copy.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from mmcv.cnn import build_norm_layer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

NormConfig = Mapping[str, Any]


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of a map."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class BatchNorm(nn.BatchNorm2d):
    """Uses its running statistics where a batch has none: a lone image of 32×32 or less."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.track_running_stats and x.numel() == self.num_features:
            return F.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        return super().forward(x)


def tolerant_norm(norm_cfg: NormConfig) -> dict[str, Any]:
    """The same settings, with our BatchNorm in place of PyTorch's."""
    settings = dict(norm_cfg)
    if settings.get("type") in ("BN", "BN2d"):
        settings["type"] = BatchNorm
    return settings


def build_norm(norm_cfg: NormConfig, channels: int) -> nn.Module:
    return build_norm_layer(tolerant_norm(norm_cfg), channels)[1]


@contextmanager
def statistics_held(module: nn.Module) -> Iterator[None]:
    """BatchNorms still use the batch's statistics, but leave their running ones as they are."""
    norms = [m for m in module.modules() if isinstance(m, _BatchNorm) and m.training]
    settings = [(norm.momentum, norm.num_batches_tracked) for norm in norms]
    for norm in norms:
        norm.momentum, norm.num_batches_tracked = 0.0, None
    try:
        yield
    finally:
        for norm, setting in zip(norms, settings, strict=True):
            norm.momentum, norm.num_batches_tracked = setting
