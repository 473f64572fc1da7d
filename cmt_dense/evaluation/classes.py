"""Scores a classifier."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from cmt_dense.errors import UserError
from cmt_dense.evaluation.scorer import (
    ReadImage,
    Scorer,
    Side,
    Suspect,
    WeightedScore,
    add_confusions,
    ratios,
)
from cmt_dense.structures import Classification, Sample, backdrop
from cmt_dense.viz.drawing import titled
from cmt_dense.viz.pages import Case, Page

_THUMBNAIL = 256
_WORST = 24


@dataclass(frozen=True)
class ClassRow:
    sample: Sample
    label: int
    predicted: int
    score: float  # the probability of the predicted class
    chance: float  # the probability of the labelled class


class ClassScorer(Scorer[Classification, ClassRow]):
    title = "top-1"

    def row(self, sample: Sample, found: Classification) -> ClassRow:
        assert sample.label is not None
        scores = found.scores.tolist()
        return ClassRow(sample, sample.label, found.label, max(scores), scores[sample.label])

    def row_of_tested(self, tested: Mapping[str, Any]) -> ClassRow | None:
        if not self.classes or len(tested.get("gt_label", ())) != 1 or "pred_score" not in tested:
            return None
        index = tested.get("sample_idx")
        path = Path(tested.get("img_path") or f"image {index}")
        height, width = tested.get("ori_shape", (0, 0))[:2]
        sample = Sample(path, (width, height), label=int(tested["gt_label"]), index=index)
        return self.row(sample, self._predicted(tested))

    def weighted_score(self) -> WeightedScore:
        labels = np.array([row.label for row in self.rows])
        hits = labels == [row.predicted for row in self.rows]

        def score(weights: np.ndarray) -> np.ndarray:
            right = np.bincount(labels, weights * hits, len(self.classes))
            seen = np.bincount(labels, weights, len(self.classes))
            return 100 * np.append(right.sum() / seen.sum(), ratios(right, seen))

        return score

    def describe(self, page: Page, read_image: ReadImage, threshold: float | None) -> None:
        counts = np.zeros((len(self.classes),) * 2, np.int64)
        for row in self.rows:
            counts[row.label, row.predicted] += 1
        add_confusions(page, self.classes, counts, "images")
        wrong = [row for row in self.rows if row.label != row.predicted]
        page.cases_note = "The mistakes that gave the label the least probability. " + (
            "Such an image may be labelled wrongly." if wrong else "There are none."
        )
        for row in sorted(wrong, key=lambda row: row.chance)[:_WORST]:
            try:
                image = read_image(row.sample)
            except UserError:  # a stock data set may read other formats, or other places
                continue
            picture = ImageOps.pad(backdrop(image, _THUMBNAIL), (_THUMBNAIL,) * 2, color="white")
            caption = (
                f"labelled {self.classes[row.label]}; predicted {self.classes[row.predicted]}, "
                f"at {row.score:.0%}"
            )
            page.cases.append(Case(row.sample.image.name, caption, picture))

    def draw_tested(
        self, tested: Mapping[str, Any], image: np.ndarray, side: int, threshold: float
    ) -> Image.Image:
        picture = self._predicted(tested).draw(image, side)
        return titled(picture, f"label: {self.classes[int(tested['gt_label'])]}")

    def suspects(self, pairs: Iterable[tuple[Sample, Classification]]) -> Iterator[list[Suspect]]:
        for sample, found in pairs:
            row = self.row(sample, found)
            lead = row.score - row.chance
            labelled = Side(self.classes[row.label])
            yield [Suspect("class", lead, labelled, Side(found.name))] if lead > 0 else []

    def labels_key(self, sample: Sample) -> object:
        assert sample.label is not None
        return self.classes[sample.label]

    def _predicted(self, tested: Mapping[str, Any]) -> Classification:
        return Classification(self.classes, tested["pred_score"].float().cpu().numpy())
