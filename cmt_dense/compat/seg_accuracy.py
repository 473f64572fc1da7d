"""Finds the pixel accuracy that mmseg's heads log, without waiting for the GPU.

mmseg picks out the labelled pixels, and so waits twice for each head and step to learn how many
there are. Can go when it masks them instead.
"""

import torch
from torch import Tensor


def install() -> None:
    from mmseg.models.decode_heads import decode_head

    decode_head.accuracy = pixel_accuracy


def pixel_accuracy(logits: Tensor, labels: Tensor, ignore_index: int | None = None) -> Tensor:
    if ignore_index is None:
        counted = torch.ones_like(labels, dtype=torch.bool)
    else:
        counted = labels != ignore_index
    right, tiny = (logits.max(dim=1).indices == labels) & counted, torch.finfo(torch.float32).eps
    return (100 * (right.sum() + tiny) / (counted.sum() + tiny))[None]
