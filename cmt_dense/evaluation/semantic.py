"""Holds a segmenter's answers against the masks."""

import hashlib
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from cmt_dense.data.mm.load_image import rule_of
from cmt_dense.errors import UserError
from cmt_dense.evaluation.scorer import (
    Gatherer,
    Judge,
    Scorer,
    Side,
    Suspect,
    add_confusions,
    ratios,
    with_mean,
)
from cmt_dense.media.images import read_image
from cmt_dense.media.masks import IGNORED
from cmt_dense.structures import Patch, Segmentation, shrunk_labels
from cmt_dense.viz.drawing import side_by_side, with_legend
from cmt_dense.viz.pages import Case, Page

Pairs = Iterable[tuple[Segmentation, Segmentation]]

_THINNEST = 0.01  # of the image's side: thinner differences are the blur of an outline
_AMPLE_AREA = 0.01  # of the image: a much smaller region scores less
_MOST_REGIONS = 10  # of an image

_SIDE = 548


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


class PixelEvidence(Gatherer):
    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        self.results += [self._row(s) if "gt_sem_seg" in s else {} for s in data_samples]

    def _row(self, sample: dict[str, Any]) -> dict[str, Any]:
        truth, found = (sample[key]["data"][0].long() for key in ("gt_sem_seg", "pred_sem_seg"))
        truth, count = truth.to(found.device), len(self.classes)
        pairs = (truth * count + found)[truth < count].bincount().cpu().numpy()
        cells, (height, width) = np.flatnonzero(pairs), truth.shape
        ratio = _SIDE / max(width, height)
        size = (max(1, round(width * ratio)), max(1, round(height * ratio)))
        # Kept small, since only the end shows which images are the worst.
        maps = np.stack([shrunk_labels(each.cpu().numpy(), size) for each in (truth, found)])
        return {
            "path": sample.get("img_path"),
            "size": (width, height),
            "cells": cells,
            "counts": pairs[cells],
            "wrong": pairs[cells[cells % (count + 1) > 0]].sum() / max(1, pairs.sum()),
            "maps": (maps.shape, zlib.compress(maps.astype(np.uint16).tobytes(), 1)),
        }

    def describe(self, page: Page) -> None:
        counts = np.zeros(len(self.classes) ** 2, np.int64)
        for row in self.rows:
            counts[row["cells"]] += row["counts"]
        add_confusions(page, self.classes, counts.reshape(len(self.classes), -1), "pixels")
        page.cases_note = "By the share of their labelled pixels that are wrong."
        for row in sorted(self.rows, key=lambda row: -row["wrong"])[:12]:
            try:
                image = read_image(Path(row["path"] or ""), row["size"], rule_of(self.dataset))
            except UserError:  # a stock data set may read other formats, or other places
                continue
            shape, packed = row["maps"]
            maps = np.frombuffer(zlib.decompress(packed), np.uint16).reshape(shape)
            truth, found = (Segmentation(self.classes, each) for each in maps)
            picture = compare_labels(image, truth, found, _SIDE)
            page.cases.append(Case(Path(row["path"]).name, f"{row['wrong']:.1%} wrong", picture))


def compare_labels(
    image: np.ndarray, truth: Segmentation | None, found: Segmentation, side: int
) -> Image.Image:
    sides = {"labels": truth, "predictions": found} if truth else {"predictions": found}
    pictures = {title: labels.paint(image, side) for title, labels in sides.items()}
    return with_legend(side_by_side(pictures), found.legend(*sides.values()))
