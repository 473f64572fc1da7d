"""pycocotools' evaluation, in time that follows the overlapping pairs, and not all pairs.

Its own would take hours on a slide of thousands of objects.
"""

from typing import Any

import numpy as np
from pycocotools import mask as rle
from pycocotools.cocoeval import COCOeval

_CHUNK = 256  # detections, whose overlaps are computed at once

Pairs = list[list[tuple[float, int]]]  # for each detection, its overlaps, each with its object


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
        pairs: Pairs = [[] for _ in found]
        for start in range(0, len(found) if objects else 0, _CHUNK):
            ious = rle.iou([each[key] for each in found[start : start + _CHUNK]], shapes, crowds)
            for row, column in zip(*np.nonzero(ious >= self.params.iouThrs[0]), strict=True):
                pairs[start + row].append((float(ious[row, column]), int(column)))
        return found, pairs

    def evaluateImg(self, imgId: Any, catId: Any, aRng: Any, maxDet: int) -> dict[str, Any] | None:
        objects, (found, pairs) = self._gts[imgId, catId], self.ious[imgId, catId]
        if not objects and not found:
            return None
        is_ignored = [bool(x["ignore"]) or not aRng[0] <= x["area"] <= aRng[1] for x in objects]
        matches = np.zeros((len(self.params.iouThrs), len(found)))
        skipped = np.tile([not aRng[0] <= x["area"] <= aRng[1] for x in found], (len(matches), 1))
        # An object that counts beats one that is ignored; then the closest wins, and then the last.
        choices = [
            (row, sorted(overlaps, key=lambda pair: (not is_ignored[pair[1]], *pair), reverse=True))
            for row, overlaps in enumerate(pairs)
            if overlaps
        ]
        for level, least in enumerate(self.params.iouThrs.tolist()):
            taken: set[int] = set()
            for row, overlaps in choices:
                free = (n for iou, n in overlaps if iou >= least and n not in taken)
                if (best := next(free, None)) is not None:
                    matches[level, row], skipped[level, row] = objects[best]["id"], is_ignored[best]
                    taken |= set() if objects[best]["iscrowd"] else {best}
        return {
            "image_id": imgId,
            "category_id": catId,
            "aRng": aRng,
            "dtScores": [each["score"] for each in found],
            "dtMatches": matches,
            "dtIgnore": skipped.astype(bool),
            "gtIgnore": np.array(is_ignored, int),
        }
