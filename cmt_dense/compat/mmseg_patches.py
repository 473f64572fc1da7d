"""Patches mmseg's weighted cross-entropy, its logged accuracy and its focal loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def patch_class_weights() -> None:
    """Makes mmseg's `CrossEntropyLoss(class_weight=…)` work where some pixels are ignored.

    mmseg looks up a weight for the ignored label too, and raises IndexError. The patch affects
    only losses that are built after it. Can go when mmseg skips that label.
    """
    from mmseg.models.losses import cross_entropy_loss

    stock = cross_entropy_loss.cross_entropy
    if stock.__module__ == __name__:
        return

    def cross_entropy(pred: Tensor, label: Tensor, *args: Any, **options: Any) -> Tensor:
        weights = options.get("class_weight")
        averages = options.get("reduction", "mean") == "mean" and options.get("avg_factor") is None
        if weights is not None and averages:
            options["avg_factor"] = weights[label[label != options.get("ignore_index", -100)]].sum()
        return stock(pred, label, *args, **options)

    cross_entropy_loss.cross_entropy = cross_entropy


def patch_accuracy() -> None:
    """Makes mmseg's heads compute the pixel accuracy that they log without waiting for the GPU.

    mmseg picks out the labelled pixels, and so waits twice for each head and step to learn how
    many there are. Can go when it masks them instead.
    """
    from mmseg.models.decode_heads import decode_head

    decode_head.accuracy = pixel_accuracy


def pixel_accuracy(logits: Tensor, labels: Tensor, ignore_index: int | None = None) -> Tensor:
    if ignore_index is None:
        counted = torch.ones_like(labels, dtype=torch.bool)
    else:
        counted = labels != ignore_index
    right = (logits.max(dim=1).indices == labels) & counted
    tiny = torch.finfo(torch.float32).eps
    return (100 * (right.sum() + tiny) / (counted.sum() + tiny))[None]


def patch_focal_loss() -> None:
    """Makes mmseg's `FocalLoss` work on a CPU.

    There it keeps only one column of its one-hot labels, and fails on the shapes. Can go when
    mmseg slices them as it does on CUDA.
    """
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
