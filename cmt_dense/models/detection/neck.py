"""A feature pyramid that costs next to nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.compat.lone_values import BatchNorm
from cmt_dense.models.layers import Pointwise
from cmt_dense.models.weights import fill_part


class SumNeck(nn.Module):
    """Brings each map to `out_channels`, and adds the coarser ones to it.

    Args:
        in_channels: The width of each map, finest first.
        out_channels: The width of the sums.
        start_level: The maps before this one are passed on as they are.
        init_cfg: Names weights that `pretrain` wrote, as `dict(type="Pretrained", checkpoint=…)`.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int,
        start_level: int = 0,
        init_cfg: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = list(in_channels)
        self.start_level = start_level
        self.init_cfg = init_cfg
        self.laterals = nn.ModuleList(
            nn.Sequential(Pointwise(width, out_channels), BatchNorm(out_channels))
            for width in in_channels[start_level:]
        )

    def init_weights(self) -> None:
        if self.init_cfg:
            source = self.init_cfg["checkpoint"]
            fill_part(self, "neck", read_checkpoint(source), source)

    def forward(self, levels: Sequence[Tensor]) -> tuple[Tensor, ...]:
        sums: list[Tensor] = []
        summed = levels[self.start_level :]
        for lateral, level in zip(self.laterals[::-1], summed[::-1], strict=True):
            x = lateral(level.contiguous(memory_format=torch.channels_last))
            sums.append(x + F.interpolate(sums[-1], x.shape[2:]) if sums else x)
        return (*levels[: self.start_level], *sums[::-1])
