"""Box voting: a box that NMS kept becomes the weighted mean of itself and its duplicates."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Detections = tuple[Tensor, Tensor, Tensor]  # boxes, scores and labels

_POWER = 4  # of a box's score, which gives its weight
_MOST_VOTED = 300  # bounds the memory for a crowded image
_TINY = 1e-30


def voted(kept: Detections, candidates: Detections, test_cfg: Mapping[str, Any]) -> Tensor:
    """Returns the kept boxes, which come best first, after the vote that `test_cfg` may ask for."""
    if not test_cfg.get("box_voting"):
        return kept[0]
    own, _, own_labels = (each[:_MOST_VOTED] for each in kept)
    rows = (candidates[1] > test_cfg.get("score_thr", 0)).nonzero()[:, 0]
    boxes, scores, labels = (each[rows] for each in candidates)
    ours = [own[:, n, None] for n in range(4)]
    theirs = [boxes[:, n] for n in range(4)]
    width, height = (
        (ours[n + 2].minimum(theirs[n + 2]) - ours[n].maximum(theirs[n])).clamp(min=0)
        for n in (0, 1)
    )
    shared = width * height
    union = _area(*ours) + _area(*theirs) - shared
    is_duplicate = shared > test_cfg["nms"]["iou_threshold"] * union
    weights = (is_duplicate & (own_labels[:, None] == labels)).float() * scores.float() ** _POWER
    shifts = [(weights * (x - start)).sum(dim=1) for x, start in zip(theirs, ours, strict=True)]
    moved = own + torch.stack(shifts, dim=1) / (weights.sum(dim=1, keepdim=True) + _TINY)
    return torch.cat([moved, kept[0][_MOST_VOTED:]])


def _area(left: Tensor, top: Tensor, right: Tensor, bottom: Tensor) -> Tensor:
    return (right - left) * (bottom - top)
