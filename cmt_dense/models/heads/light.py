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
        taken = slice(step // 2, None, step)
        down, across = (
            self._enlarger(old, new, logits)[:, taken]
            for old, new in zip(logits.shape[2:], labels.shape[1:], strict=True)
        )
        logits, labels = down.T @ logits @ across, labels[:, taken, taken]
        losses = self.loss_decode
        return {
            str(loss.loss_name): loss(logits, labels, ignore_index=self.ignore_index)
            for loss in (losses if isinstance(losses, nn.ModuleList) else [losses])
        }

    def _enlarger(self, old: int, new: int, like: Tensor) -> Tensor:
        """[old, new]: mmseg's resizing along one axis, as a matrix from which to pick pixels."""
        identity = torch.eye(old, device=like.device)[None]
        return F.interpolate(identity, new, mode="linear", align_corners=self.align_corners)[0].to(
            like
        )
