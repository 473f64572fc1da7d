"""Non-maximum suppression: plain, soft, and as groups."""

import numpy as np
import torch
import torchvision
from torch import Tensor

_NAIVE, _LINEAR, _GAUSSIAN = range(3)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """Returns the indices of the kept boxes, best first."""
    corners = _corners(boxes, offset)
    return torchvision.ops.nms(corners, scores.to(corners.dtype), iou_threshold)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Returns the kept boxes' indices, best first. `dets` gets the boxes and lowered scores."""
    # The loop is sequential and its arrays small, which NumPy does several times faster.
    corners = _corners(boxes, offset).detach().numpy()
    areas = np.prod(corners[:, 2:] - corners[:, :2], axis=1)
    live = np.arange(len(corners))
    live_scores = scores.detach().float().numpy().copy()
    kept = []
    kept_scores = []
    while live.size:
        position = live_scores.argmax()
        best = live[position]
        kept.append(best)
        kept_scores.append(live_scores[position])

        top_left = np.maximum(corners[best, :2], corners[live, :2])
        bottom_right = np.minimum(corners[best, 2:], corners[live, 2:])
        overlap = np.prod((bottom_right - top_left).clip(min=0), axis=1)
        union = areas[best] + areas[live] - overlap
        iou = np.divide(overlap, union, out=np.zeros_like(overlap), where=union > 0)
        if method == _GAUSSIAN:
            live_scores *= np.exp(-(iou**2) / sigma)
        else:
            live_scores *= np.where(iou < iou_threshold, 1, 1 - iou if method == _LINEAR else 0)

        stays = live_scores >= min_score
        stays[position] = False
        live = live[stays]
        live_scores = live_scores[stays]

    indices = torch.tensor(kept, dtype=torch.long)
    dets[: len(kept), :4] = boxes[indices]
    dets[: len(kept), 4] = torch.tensor(kept_scores)
    return indices


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """Returns each kept box's index, followed by those of the boxes that it suppresses."""
    order = dets[:, 4].argsort(descending=True, stable=True)
    boxes = _corners(dets[order, :4], 0)
    overlaps = (torchvision.ops.box_iou(boxes, boxes) >= iou_threshold).numpy()
    is_free = np.ones(len(order), bool)
    groups = []
    for best in range(len(order)):
        if is_free[best]:
            is_free[best] = False
            suppressed = np.flatnonzero(is_free & overlaps[best])
            is_free[suppressed] = False
            groups.append(order.numpy()[[best, *suppressed]].tolist())
    return groups


def _corners(boxes: Tensor, offset: int) -> Tensor:
    """Returns the boxes in at least float32. An `offset` of 1 counts the far edges as inside."""
    corners = boxes.to(torch.promote_types(boxes.dtype, torch.float32))
    return corners + corners.new_tensor([0, 0, offset, offset]) if offset else corners
