"""pycocotools' evaluation, in time that follows the overlapping pairs, and not all pairs.

Its own would take hours on a slide of thousands of objects.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools.cocoeval import COCOeval

from cmt_dense.tasks.objects.overlaps import Pairs, overlapping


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
