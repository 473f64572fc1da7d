"""The sigmoid focal loss."""

import torch
import torch.nn.functional as F
from torch import Tensor


def focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """Writes the sigmoid focal loss into `output`. mmdet takes it from mmcv on CUDA only.

    `logits` is [samples, classes]. `labels` holds class indices, with `classes` for background.
    """
    margin, _, balance = _focal_terms(logits, labels, weight, alpha)
    output.copy_(-balance * torch.sigmoid(-margin) ** gamma * F.logsigmoid(margin))


def focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    margin, sign, balance = _focal_terms(logits, labels, weight, alpha)
    miss = torch.sigmoid(-margin)
    slope = miss**gamma * (gamma * torch.sigmoid(margin) * F.logsigmoid(margin) - miss)
    grad_input.copy_(sign * balance * slope)


def _focal_terms(
    logits: Tensor, labels: Tensor, weight: Tensor, alpha: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the logits signed towards the right answer, those signs, and each one's weight."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    positive = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    sign = torch.where(positive, 1.0, -1.0)
    balance = torch.full_like(logits, 1 - alpha).masked_fill_(positive, alpha)
    if weight.numel():
        # Background has no entry in `weight`, and counts once.
        balance *= F.pad(weight, (0, 1), value=1)[labels, None]
    return sign * logits, sign, balance
