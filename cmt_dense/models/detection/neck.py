"""A feature pyramid that costs next to nothing."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmt_dense.compat.lone_values import BatchNorm
from cmt_dense.models.layers import Pointwise


class SumNeck(nn.Module):
    """Brings each map to `out_channels`, and adds the coarser ones to it."""

    def __init__(self, in_channels: Sequence[int], out_channels: int) -> None:
        super().__init__()
        self.in_channels = list(in_channels)
        self.laterals = nn.ModuleList(
            nn.Sequential(Pointwise(width, out_channels), BatchNorm(out_channels))
            for width in in_channels
        )

    def forward(self, levels: Sequence[Tensor]) -> tuple[Tensor, ...]:
        sums: list[Tensor] = []
        for lateral, level in zip(self.laterals[::-1], levels[::-1], strict=True):
            x = lateral(level.contiguous(memory_format=torch.channels_last))
            sums.append(x + F.interpolate(sums[-1], x.shape[2:]) if sums else x)
        return tuple(sums[::-1])
