"""Which of an image's objects overlap, in memory that follows the pairs that do."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as rle

_CHUNK = 256  # detections, whose overlaps are computed at once

Pairs = list[list[tuple[float, int]]]  # for each detection, its overlaps, each with its object


def overlapping(
    found: Sequence[Any], objects: Sequence[Any], crowds: Sequence[int], least: float
) -> Pairs:
    """Both are COCO's boxes, or its RLE masks. With a crowd, it is the detection's share in it."""
    pairs: Pairs = [[] for _ in found]
    for start in range(0, len(found) if len(objects) else 0, _CHUNK):
        ious = rle.iou(list(found[start : start + _CHUNK]), list(objects), list(crowds))
        for row, column in zip(*np.nonzero(ious >= least), strict=True):
            pairs[start + row].append((float(ious[row, column]), int(column)))
    return pairs


def as_coco(boxes: np.ndarray) -> list[list[float]]:
    """From corners to (left, top, width, height)."""
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()
