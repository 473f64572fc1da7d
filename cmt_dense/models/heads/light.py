"""A segmentation head whose training step a CPU can afford."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmt_dense.models.heads.dilated import DilatedConvHead


class LightSegHead(DilatedConvHead):
    """`DilatedConvHead`, whose loss takes one pixel of each `loss_stride` × `loss_stride`.

    The logits are four times coarser than the labels, so the other pixels add little but time.
    """

    def __init__(self, *args: Any, loss_stride: int = 3, **options: Any) -> None:
        super().__init__(*args, **options)
        self.loss_stride = loss_stride

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return super().forward([x.contiguous(memory_format=torch.channels_last) for x in inputs])

    def loss_by_feat(self, logits: Tensor, samples: Sequence[Any]) -> dict[str, Tensor]:
        labels, step = self._stack_batch_gt(samples)[:, 0], self.loss_stride
        first = step // 2
        rows, columns = (
            (torch.arange(first, side, step, device=labels.device) + 0.5) / side * 2 - 1
            for side in labels.shape[1:]
        )
        grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)
        grid = grid.expand(len(labels), -1, -1, -1)
        logits = F.grid_sample(logits.float(), grid, padding_mode="border", align_corners=False)
        labels = labels[:, first::step, first::step]
        losses = self.loss_decode
        return {
            str(loss.loss_name): loss(logits, labels, ignore_index=self.ignore_index)
            for loss in (losses if isinstance(losses, nn.ModuleList) else [losses])
        }
