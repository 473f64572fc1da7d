"""Matches detections to objects, and finds their average precision, exactly as pycocotools does.

Only overlapping pairs cost it time. pycocotools compares all pairs in Python, which would take
hours on a slide of thousands of objects.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from pycocotools import mask as rle

from cmt_dense.media.header import Size
from cmt_dense.structures import Detections, Record, compressed

IOUS = np.linspace(0.5, 0.95, 10)
AT_50 = 0  # an index into IOUS
AT_75 = 5
RECALLS = np.linspace(0, 1, 101)
AREAS = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
_CHUNK = 256  # detections, whose overlaps are computed at once

Pairs = list[list[tuple[float, int]]]  # for each detection, its (IoU, object index) pairs


def overlapping(
    found: Sequence[Any], objects: Sequence[Any], crowds: Sequence[int], least: float
) -> Pairs:
    """Returns, for each detection, the objects that it overlaps with an IoU of `least` or more.

    Both are COCO boxes, or both RLE masks. For a crowd, the overlap is the share of the detection
    that lies inside it.
    """
    pairs: Pairs = [[] for _ in found]
    if len(objects) == 0:
        return pairs
    for start in range(0, len(found), _CHUNK):
        ious = rle.iou(list(found[start : start + _CHUNK]), list(objects), list(crowds))
        for row, column in zip(*np.nonzero(ious >= least), strict=True):
            pairs[start + row].append((float(ious[row, column]), int(column)))
    return pairs


def as_coco(boxes: np.ndarray) -> list[list[float]]:
    """Converts boxes from corners to (left, top, width, height)."""
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()


def greedy_matches(
    pairs: Pairs, is_ignored: Sequence[int], crowds: Sequence[int], thresholds: Sequence[float]
) -> np.ndarray:
    """Returns [thresholds, detections]: the index of the object that each matches, or -1.

    The detections must be sorted by score, highest first.
    """
    matches = np.full((len(thresholds), len(pairs)), -1)
    # An object that counts beats one that is ignored; then the closest wins, and then the last.
    choices = [
        (row, sorted(overlaps, key=lambda pair: (not is_ignored[pair[1]], *pair), reverse=True))
        for row, overlaps in enumerate(pairs)
        if overlaps
    ]
    for level, least in enumerate(thresholds):
        taken: set[int] = set()
        for row, overlaps in choices:
            free = (n for iou, n in overlaps if iou >= least and n not in taken)
            if (best := next(free, None)) is not None:
                matches[level, row] = best
                if not crowds[best]:
                    taken.add(best)
    return matches


class Matches(NamedTuple):
    """Detections and whether each matched an object, along the last axis, highest score first."""

    labels: np.ndarray
    scores: np.ndarray
    ranks: np.ndarray  # among those of the same image and class
    hits: np.ndarray  # [AREAS, IOUS, detections]
    ignored: np.ndarray  # same shape: it fell on a crowd, or outside the range of areas

    @classmethod
    def of(
        cls, objects: Sequence[Record], size: Size, found: Detections, masks: bool, most: float
    ) -> Self:
        """Matches one image's boxes or masks. Only each class's `most` highest scores count."""
        scores = found.mask_scores if masks and found.mask_scores is not None else found.scores
        assert scores is not None
        order = np.argsort(-scores, kind="stable")
        ranks = np.zeros(len(order), int)
        for label in np.unique(found.labels):
            is_own = found.labels[order] == label
            ranks[is_own] = np.arange(is_own.sum())
        order = order[ranks < most]
        found = found.only(order)
        if masks:
            shapes: list[Any] = [patch.to_coco(size) for patch in found.patches or ()]
            areas = np.array([rle.area(shape) for shape in shapes])
            labelled = [compressed(each["segmentation"], size) for each in objects]
        else:
            shapes = as_coco(found.boxes)
            areas = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(axis=1)
            labelled = [each["bbox"] for each in objects]
        crowds = [int(each["iscrowd"]) for each in objects]
        pairs = [
            [pair for pair in near if objects[pair[1]]["category_id"] == label]
            for near, label in zip(
                overlapping(shapes, labelled, crowds, IOUS[0]), found.labels, strict=True
            )
        ]
        hits = np.zeros((len(AREAS), len(IOUS), len(found)), bool)
        ignored = hits.copy()
        for area, (low, high) in enumerate(AREAS.values()):
            counts = counted(objects, area)
            taken = greedy_matches(pairs, (~counts).tolist(), crowds, IOUS.tolist())
            hits[area] = np.append(counts, False)[taken]
            ignored[area] = np.where(taken < 0, (areas < low) | (areas > high), ~hits[area])
        return cls(found.labels, scores[order], ranks[ranks < most], hits, ignored)

    @classmethod
    def joined(cls, images: Sequence[Self]) -> tuple[Self, np.ndarray]:
        """Returns the detections of many images, and the index of each one's image."""
        whole = cls(*(np.concatenate(field, axis=-1) for field in zip(*images, strict=True)))
        owners = np.repeat(np.arange(len(images)), [len(each.labels) for each in images])
        order = np.argsort(-whole.scores, kind="stable")
        return whole.only(order), owners[order]

    def only(self, rows: np.ndarray) -> Self:
        return type(self)(*(field[..., rows] for field in self))


def counted(objects: Sequence[Record], area: int = 0) -> np.ndarray:
    """Returns whether each object counts: it is not a crowd, and lies in that range of AREAS."""
    low, high = list(AREAS.values())[area]
    return np.array([not x["iscrowd"] and low <= x["area"] <= high for x in objects], bool)


def precision_curve(found: np.ndarray, made: np.ndarray, objects: float) -> np.ndarray:
    """Returns the precision at each of RECALLS, or NaN if there are no objects.

    `found` and `made` count the hits and all the detections so far, at each hit in turn.
    """
    if not objects:
        return np.full(len(RECALLS), np.nan)
    precisions = np.maximum.accumulate((found / np.maximum(made, 1))[::-1])[::-1]
    return np.append(precisions, 0)[np.searchsorted(found / objects, RECALLS)]


def average_precision(found: np.ndarray, made: np.ndarray, objects: float) -> float:
    return float(precision_curve(found, made, objects).mean())
