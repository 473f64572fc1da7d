"""Holds a segmenter's answers against the masks."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from cmt_dense.data.media.masks import IGNORED
from cmt_dense.data.patch import Patch
from cmt_dense.data.predictions import Segmentation, shrunk_labels
from cmt_dense.tasks.judging import Judge, Scorer, Side, Suspect, ratios, with_mean

Pairs = Iterable[tuple[Segmentation, Segmentation]]

_THINNEST = 0.01  # of the image's side: thinner differences are the blur of an outline
_AMPLE_AREA = 0.01  # of the image: a much smaller region scores less
_MOST_REGIONS = 10  # of an image


class PixelJudge(Judge[Segmentation, Segmentation]):
    title = "mIoU"

    def truth_in(self, record: Mapping[str, Any], classes: Sequence[str]) -> Segmentation:
        return Segmentation(classes, record["labels"].read(record["mask"]))

    def essence(self, truth: Segmentation) -> object:
        present = (n for n in np.unique(truth.labels).tolist() if n != IGNORED)
        return sorted(
            (truth.classes[n], hashlib.sha256(np.packbits(truth.labels == n).data).hexdigest())
            for n in present
        )

    def suspects(self, pairs: Pairs) -> Iterator[list[Suspect]]:
        for truth, found in pairs:
            yield sorted(_regions(truth, found), key=lambda each: -each.score)[:_MOST_REGIONS]

    def scorer(self, pairs: Pairs, classes: Sequence[str]) -> Scorer:
        def counts(truth: np.ndarray, found: np.ndarray) -> list[np.ndarray]:
            truth, found = truth[truth != IGNORED], found[truth != IGNORED]
            return [
                np.bincount(each, minlength=len(classes))
                for each in (truth[truth == found], truth, found)
            ]

        by_image = np.array([counts(truth.labels, found.labels) for truth, found in pairs], float)

        def score(weights: np.ndarray) -> np.ndarray:
            shared, labelled, predicted = np.tensordot(weights, by_image, 1)
            return 100 * with_mean(ratios(shared, labelled + predicted - shared))

        return score

    def uncertainty(self, found: Segmentation) -> float | None:
        """The share of the pixels that the model itself expects to have wrong."""
        return None if found.sureness is None else 1 - float(found.sureness.mean())


def _regions(truth: Segmentation, found: Segmentation) -> Iterator[Suspect]:
    """Each connected area that has one class in the mask and one other in the prediction."""
    height, width = truth.labels.shape
    sureness = np.ones((1, 1), np.float32) if found.sureness is None else found.sureness
    sureness = shrunk_labels(sureness, (width, height))
    pen = np.ones((round(_THINNEST * math.sqrt(width * height)) | 1,) * 2, np.uint8)

    def thick(area: np.ndarray) -> np.ndarray:
        return cv2.morphologyEx(area.view(np.uint8), cv2.MORPH_OPEN, pen)

    is_wrong = thick((truth.labels != found.labels) & (truth.labels != IGNORED)) > 0
    codes = truth.labels[is_wrong].astype(int) * len(truth.classes) + found.labels[is_wrong]
    for code in np.unique(codes).tolist():
        labelled, predicted = divmod(code, len(truth.classes))
        area = thick((truth.labels == labelled) & (found.labels == predicted))
        _, regions, facts, _ = cv2.connectedComponentsWithStats(area)
        for region, (x, y, across, down, pixels) in enumerate(facts[1:].tolist(), 1):
            window = np.s_[y : y + down, x : x + across]
            inside, box = regions[window] == region, (x, y, x + across, y + down)
            size = 1 - math.exp(-math.sqrt(pixels / area.size / _AMPLE_AREA))
            score = float(sureness[window][inside].mean()) ** 2 * size
            sides = (Side(truth.classes[n], box) for n in (labelled, predicted))
            yield Suspect("region", score, next(sides), next(sides), Patch.of(inside, x, y))
