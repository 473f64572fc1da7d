"""A segmentation loss for short runs, in which rare classes would otherwise never be learned."""

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class BalancedLoss(nn.Module):
    """Class-balanced cross-entropy, plus one minus the soft IoU of the classes in the batch.

    Each class counts by the square root of its area in the batch, so no class weights are needed.
    """

    def __init__(self, loss_weight: float = 1.0, loss_name: str = "loss_balanced") -> None:
        super().__init__()
        self.loss_weight = loss_weight
        self.loss_name = loss_name

    def forward(
        self, logits: Tensor, labels: Tensor, weight: Tensor | None = None, ignore_index: int = 255
    ) -> Tensor:
        """Returns the loss of `logits` [B, classes, H, W] against `labels` [B, H, W].

        `weight` [B, H, W] comes from a pixel sampler, if the head has one.
        """
        is_labelled = labels != ignore_index
        labels = labels * is_labelled
        counted = is_labelled.float() if weight is None else is_labelled * weight
        log_chances = logits.float().log_softmax(1)
        log_right = log_chances.gather(1, labels[:, None])[:, 0]

        def per_class(values: Tensor) -> Tensor:
            totals = values.new_zeros(logits.shape[1])
            return totals.index_add(0, labels.flatten(), (values * counted).flatten())

        areas = per_class(torch.ones_like(log_right))
        weights = areas.clamp(min=1).rsqrt()
        entropy = -(weights * per_class(log_right)).sum() / (weights * areas).sum().clamp(min=1)
        overlaps = per_class(log_right.exp())
        predicted = (log_chances.exp() * counted[:, None]).sum((0, 2, 3))
        misses = 1 - overlaps / (predicted + areas - overlaps).clamp(min=1)
        present = areas > 0
        return self.loss_weight * (entropy + (misses * present).sum() / present.sum().clamp(min=1))
