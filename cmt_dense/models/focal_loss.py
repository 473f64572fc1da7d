"""mmdet's focal loss, in less memory on a CPU."""

import torch
from mmdet.models import losses
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_CHUNK_ELEMENTS = 2**20


class ChunkedFocalLoss(losses.FocalLoss):
    """Computes the loss in chunks of anchors, and stores only the logits for the backward pass.

    On a CPU, mmdet keeps several maps of anchors × classes: a gigabyte for two images of COCO.
    """

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: float | Tensor | None = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        whole = super().forward
        adds_up = avg_factor is not None and (reduction_override or self.reduction) == "mean"
        is_large = pred.is_cpu and pred.numel() > _CHUNK_ELEMENTS
        if not (adds_up and is_large) or weight is None or len(weight) != len(pred):
            return whole(pred, target, weight, avg_factor, reduction_override)
        rows = max(_CHUNK_ELEMENTS // pred.shape[1], 1)
        chunks = zip(pred.split(rows), target.split(rows), weight.split(rows), strict=True)
        parts = [
            checkpoint(whole, *chunk, avg_factor, "mean", use_reentrant=False) for chunk in chunks
        ]
        return torch.stack(parts).sum()
