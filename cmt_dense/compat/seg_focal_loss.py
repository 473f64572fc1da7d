"""Makes mmseg's `FocalLoss` work on a CPU.

There it keeps one column of its one-hot labels in place of all, and fails on the shapes. Can go
when mmseg slices them as it does on CUDA.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor


def install() -> None:
    from mmseg.models.losses import FocalLoss

    stock = FocalLoss.forward
    if stock.__module__ == __name__:
        return

    def forward(
        self: Any, pred: Tensor, target: Tensor, weight: Tensor | None = None, *args: Any, **kw: Any
    ) -> Tensor:
        classes = pred.shape[1]
        if pred.is_cpu and classes > 1 and target.shape != pred.shape:
            counted = target != kw.get("ignore_index", 255)
            target = F.one_hot(target * counted, classes + 1)[..., :classes].movedim(-1, 1)
            counted = counted.reshape(-1, 1)
            weight = counted if weight is None else counted * weight.reshape(len(counted), -1)
        return stock(self, pred, target, weight, *args, **kw)

    FocalLoss.forward = forward
