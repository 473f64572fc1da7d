"""Matches detections to objects as COCO does."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from pycocotools import mask as rle
from pycocotools.cocoeval import COCOeval

from cmt_dense.runs.model_file import USUAL_THRESHOLD

_CHUNK = 256  # detections, whose overlaps are computed at once

Pairs = list[list[tuple[float, int]]]  # for each detection, its overlaps, each with its object

_RECALLS = np.linspace(0, 1, 101)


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


def average_precision(found: np.ndarray, made: np.ndarray, objects: float) -> float:
    """`found` and `made` count the hits and all the detections so far, at each hit in turn."""
    if not objects:
        return np.nan
    precisions = np.maximum.accumulate((found / np.maximum(made, 1))[::-1])[::-1]
    return float(np.append(precisions, 0)[np.searchsorted(found / objects, _RECALLS)].mean())


# pycocotools' evaluation, in time that follows the overlapping pairs, and not all pairs.
#
# Its own would take hours on a slide of thousands of objects.


def greedy_matches(
    pairs: Pairs, is_ignored: Sequence[int], crowds: Sequence[int], thresholds: Sequence[float]
) -> np.ndarray:
    """[thresholds, detections]: the object that each takes, or -1. The surest must come first."""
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
                taken |= set() if crowds[best] else {best}
    return matches


class SparseEvaluation(COCOeval):
    def computeIoU(self, imgId: Any, catId: Any) -> tuple[list[Any], Pairs]:
        """The detections that count, the surest first, and their overlaps."""
        objects, key = (
            self._gts[imgId, catId],
            {"bbox": "bbox", "segm": "segmentation"}[self.params.iouType],
        )
        found = sorted(self._dts[imgId, catId], key=lambda each: -each["score"])
        found = found[: self.params.maxDets[-1]]
        shapes, crowds = [each[key] for each in objects], [int(each["iscrowd"]) for each in objects]
        return found, overlapping([x[key] for x in found], shapes, crowds, self.params.iouThrs[0])

    def evaluateImg(self, imgId: Any, catId: Any, aRng: Any, maxDet: int) -> dict[str, Any] | None:
        objects, (found, pairs) = self._gts[imgId, catId], self.ious[imgId, catId]
        if not objects and not found:
            return None
        is_ignored = [bool(x["ignore"]) or not aRng[0] <= x["area"] <= aRng[1] for x in objects]
        crowds = [each["iscrowd"] for each in objects]
        taken = greedy_matches(pairs, is_ignored, crowds, self.params.iouThrs.tolist())
        matches = np.array([*(each["id"] for each in objects), 0], float)[taken]
        is_outside = np.array([not aRng[0] <= x["area"] <= aRng[1] for x in found], bool)
        skipped = np.where(taken < 0, is_outside, np.array([*is_ignored, False])[taken])
        return {
            "image_id": imgId,
            "category_id": catId,
            "aRng": aRng,
            "dtScores": [each["score"] for each in found],
            "dtMatches": matches,
            "dtIgnore": skipped,
            "gtIgnore": np.array(is_ignored, int),
        }


class Tally(NamedTuple):
    objects: int
    found: int
    false: int

    @property
    def missed(self) -> int:
        return self.objects - self.found


@dataclass(frozen=True)
class Matches:
    # Each is an image, a category, its number of objects, and its detections' scores and hits.
    cells: list[tuple[Any, int, int, np.ndarray, np.ndarray]]

    @classmethod
    def of(cls, evaluation: Any) -> Self:
        """From a COCOeval that has run. Crowds, and what falls on them, count for nothing."""
        cells = []
        for cell in filter(None, evaluation.evalImgs):
            if cell["aRng"] == evaluation.params.areaRng[0]:
                counts = ~np.asarray(cell["dtIgnore"][0], bool)
                objects = int((np.asarray(cell["gtIgnore"]) == 0).sum())
                scores, hits = (
                    np.asarray(cell["dtScores"])[counts],
                    cell["dtMatches"][0][counts] > 0,
                )
                cells.append((cell["image_id"], cell["category_id"], objects, scores, hits))
        return cls(cells)

    def best_threshold(self) -> tuple[float, float]:
        """The one threshold for all classes that gives the best F1, and that F1."""
        scores, hits = (np.concatenate([[], *(cell[n] for cell in self.cells)]) for n in (3, 4))
        if not hits.any():
            return USUAL_THRESHOLD, 0.0
        order = np.argsort(-scores)
        scores, objects = scores[order], sum(cell[2] for cell in self.cells)
        f1 = 2 * hits[order].cumsum() / (np.arange(1, len(scores) + 1) + objects)
        lower = np.append(scores[1:], 0)
        best = np.where(scores > lower, f1, -1).argmax()  # no threshold parts equal scores
        # Halfway to the next score, so that rounding moves no detection across it.
        return float((scores[best] + lower[best]) / 2), float(f1[best])

    def by_image(self, threshold: float) -> dict[Any, Tally]:
        return self._tallies(0, threshold)

    def by_category(self, threshold: float) -> dict[Any, Tally]:
        return self._tallies(1, threshold)

    def _tallies(self, field: int, threshold: float) -> dict[Any, Tally]:
        objects, found, false = Counter[Any](), Counter[Any](), Counter[Any]()
        for cell in self.cells:
            key, kept = cell[field], cell[4][cell[3] >= threshold]
            objects[key] += cell[2]
            found[key] += int(kept.sum())
            false[key] += int((~kept).sum())
        return {key: Tally(objects[key], found[key], false[key]) for key in objects}
