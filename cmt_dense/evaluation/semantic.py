"""Scores a segmenter."""

import hashlib
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from cmt_dense.errors import UserError
from cmt_dense.evaluation.scorer import (
    ReadImage,
    Scorer,
    Side,
    Suspect,
    WeightedScore,
    add_confusions,
    ratios,
    with_mean,
)
from cmt_dense.media.masks import IGNORED
from cmt_dense.structures import Patch, Sample, Segmentation, resized_labels
from cmt_dense.viz.drawing import side_by_side, with_legend
from cmt_dense.viz.pages import Case, Page

_THINNEST = 0.01  # of the image's side: thinner differences are the blur of an outline
_AMPLE_AREA = 0.01  # of the image: a much smaller region scores less
_MOST_REGIONS = 10  # of an image
_SIDE = 548
_WORST = 12


@dataclass(frozen=True)
class PixelRow:
    sample: Sample  # without its mask
    cells: np.ndarray  # the flat indices of the confusion matrix's nonzero cells
    counts: np.ndarray
    wrong: float  # the share of the labelled pixels that are wrong
    # The labels and the prediction, kept small, since only the end shows which images are worst.
    maps: bytes
    maps_shape: tuple[int, ...]


class PixelScorer(Scorer[Segmentation, PixelRow]):
    title = "mIoU"

    def row(self, sample: Sample, found: Segmentation) -> PixelRow:
        truth = sample.mask().labels
        classes = len(self.classes)
        is_labelled = truth < classes
        pairs = np.bincount(
            truth[is_labelled].astype(np.int64) * classes + found.labels[is_labelled]
        )
        cells = np.flatnonzero(pairs)
        wrong = pairs[cells[cells % (classes + 1) > 0]].sum() / max(1, pairs.sum())
        ratio = _SIDE / max(truth.shape)
        height, width = (max(1, round(side * ratio)) for side in truth.shape)
        maps = np.stack([resized_labels(each, (width, height)) for each in (truth, found.labels)])
        packed = zlib.compress(maps.astype(np.uint16).tobytes(), 1)
        bare = Sample(sample.image, sample.size)
        return PixelRow(bare, cells, pairs[cells], wrong, packed, maps.shape)

    def row_of_tested(self, tested: Mapping[str, Any]) -> PixelRow | None:
        if "gt_sem_seg" not in tested:
            return None
        truth = self._map(tested, "gt_sem_seg")
        height, width = truth.labels.shape
        sample = Sample(Path(tested.get("img_path") or ""), (width, height), mask=lambda: truth)
        return self.row(sample, self._map(tested, "pred_sem_seg"))

    def weighted_score(self) -> WeightedScore:
        def areas(row: PixelRow) -> list[np.ndarray]:
            labelled, predicted = np.divmod(row.cells, len(self.classes))
            right = row.counts * (labelled == predicted)
            parts = ((labelled, right), (labelled, row.counts), (predicted, row.counts))
            return [np.bincount(labels, counts, len(self.classes)) for labels, counts in parts]

        by_image = np.array(list(map(areas, self.rows)))

        def score(weights: np.ndarray) -> np.ndarray:
            shared, labelled, predicted = np.tensordot(weights, by_image, 1)
            return 100 * with_mean(ratios(shared, labelled + predicted - shared))

        return score

    def describe(self, page: Page, read_image: ReadImage, threshold: float | None) -> None:
        counts = np.zeros(len(self.classes) ** 2, np.int64)
        for row in self.rows:
            counts[row.cells] += row.counts
        add_confusions(page, self.classes, counts.reshape(len(self.classes), -1), "pixels")
        page.cases_note = "By the share of their labelled pixels that are wrong."
        for row in sorted(self.rows, key=lambda row: -row.wrong)[:_WORST]:
            try:
                image = read_image(row.sample)
            except UserError:  # a stock data set may read other formats, or other places
                continue
            maps = np.frombuffer(zlib.decompress(row.maps), np.uint16).reshape(row.maps_shape)
            truth, found = (Segmentation(self.classes, each) for each in maps)
            picture = compare_labels(image, truth, found, _SIDE)
            page.cases.append(Case(row.sample.image.name, f"{row.wrong:.1%} wrong", picture))

    def draw_tested(
        self, tested: Mapping[str, Any], image: np.ndarray, side: int, threshold: float
    ) -> Image.Image:
        truth = self._map(tested, "gt_sem_seg") if "gt_sem_seg" in tested else None
        return compare_labels(image, truth, self._map(tested, "pred_sem_seg"), side)

    def suspects(self, pairs: Iterable[tuple[Sample, Segmentation]]) -> Iterator[list[Suspect]]:
        for sample, found in pairs:
            regions = _regions(sample.mask(), found)
            yield sorted(regions, key=lambda each: -each.score)[:_MOST_REGIONS]

    def labels_key(self, sample: Sample) -> object:
        labels = sample.mask().labels
        present = (n for n in np.unique(labels).tolist() if n != IGNORED)
        return sorted(
            (self.classes[n], hashlib.sha256(np.packbits(labels == n).data).hexdigest())
            for n in present
        )

    def _map(self, tested: Mapping[str, Any], key: str) -> Segmentation:
        labels = tested[key]["data"][0]
        is_number = labels.dtype == torch.uint8  # a binary head gives floats
        return Segmentation(self.classes, (labels if is_number else labels.long()).cpu().numpy())


def _regions(truth: Segmentation, found: Segmentation) -> Iterator[Suspect]:
    """Yields a suspect for each connected area that is labelled one class and predicted another."""
    height, width = truth.labels.shape
    confidence = np.ones((1, 1), np.float32) if found.confidence is None else found.confidence
    confidence = resized_labels(confidence, (width, height))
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
            inside = regions[window] == region
            box = (x, y, x + across, y + down)
            size = 1 - math.exp(-math.sqrt(pixels / area.size / _AMPLE_AREA))
            score = float(confidence[window][inside].mean()) ** 2 * size
            sides = (Side(truth.classes[n], box) for n in (labelled, predicted))
            yield Suspect("region", score, next(sides), next(sides), Patch.of(inside, x, y))


def compare_labels(
    image: np.ndarray, truth: Segmentation | None, found: Segmentation, side: int
) -> Image.Image:
    sides = {"labels": truth, "predictions": found} if truth else {"predictions": found}
    pictures = {title: labels.paint(image, side) for title, labels in sides.items()}
    return with_legend(side_by_side(pictures), found.legend(*sides.values()))
