"""Chooses the places that learn each object."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou

_CENTRE_RADIUS = 3  # in strides; each one beyond it costs ten times more
_IOU_WEIGHT = 3
_TINY = 1e-7


class Assignment(NamedTuple):
    places: Tensor
    objects: Tensor  # the one that each of those places learns
    overlaps: Tensor  # of its box with that object's


@torch.no_grad()
def assign(
    priors: Tensor, boxes: Tensor, scores: Tensor, truth: Tensor, labels: Tensor, most: int
) -> Assignment:
    """RTMDet's rule: an object takes the places that are near it and already predict it best.

    It takes more of them as they get better, up to `most`. Unlike in mmdet's assigner, an object
    that falls between the grid's points gets a place too, and more classes cost no more time.
    `priors` are (x, y, stride, stride), and `scores` are [places, classes], from 0 to 1.
    """
    if not len(truth):
        return Assignment(labels, labels, boxes.new_zeros(0))
    overlaps, points, strides = box_iou(truth, boxes), priors[:, :2], priors[:, 2]
    distances = torch.cdist((truth[:, :2] + truth[:, 2:]) / 2, points) / strides
    own = scores.T[labels].clamp(_TINY, 1 - _TINY)
    costs = (
        -(overlaps * own.log() + (1 - overlaps) * (-own).log1p()) * (overlaps - own).square()
        - _IOU_WEIGHT * (overlaps + _TINY).log()
        + 10 ** (distances - _CENTRE_RADIUS).clamp(max=8)
    )
    most = min(most, len(priors))
    counts = overlaps.topk(most).values.sum(dim=1, keepdim=True).floor().clamp(min=1)
    cheapest, places = costs.topk(most, largest=False)
    cheapest = cheapest.masked_fill(torch.arange(most, device=truth.device) >= counts, torch.inf)
    bids, objects = torch.full_like(costs, torch.inf).scatter(1, places, cheapest).min(dim=0)
    places = bids.isfinite().nonzero()[:, 0]
    return Assignment(places, objects[places], overlaps[objects[places], places])


def covered(priors: Tensor, boxes: Tensor) -> Tensor:
    """[boxes, places]: whether the place lies in the box."""
    x, y = priors[:, 0], priors[:, 1]
    left, top, right, bottom = boxes.T[..., None]
    return (x >= left) & (x <= right) & (y >= top) & (y <= bottom)
