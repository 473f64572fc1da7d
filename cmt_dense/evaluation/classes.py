"""Holds a classifier's answers against the labels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps

from cmt_dense.data.mm.load_image import image_of
from cmt_dense.errors import UserError
from cmt_dense.evaluation.scorer import (
    Gatherer,
    Judge,
    Scorer,
    Side,
    Suspect,
    add_confusions,
    ratios,
)
from cmt_dense.structures import Classification, backdrop
from cmt_dense.viz.pages import Case, Page

Pairs = Iterable[tuple[str, Classification]]

_THUMBNAIL = 256


class ClassJudge(Judge[str, Classification]):
    title = "top-1"

    def truth_in(self, record: Mapping[str, Any], classes: Sequence[str]) -> str:
        return classes[int(record["gt_label"])]

    def essence(self, truth: str) -> object:
        return truth

    def suspects(self, pairs: Pairs) -> Iterator[list[Suspect]]:
        for name, found in pairs:
            lead = float(found.scores.max() - found.scores[found.classes.index(name)])
            yield [Suspect("class", lead, Side(name), Side(found.name))] if lead > 0 else []

    def scorer(self, pairs: Pairs, classes: Sequence[str]) -> Scorer:
        labels, hits = np.array([(classes.index(n), n == found.name) for n, found in pairs]).T

        def score(weights: np.ndarray) -> np.ndarray:
            right, seen = (np.bincount(labels, w, len(classes)) for w in (weights * hits, weights))
            return 100 * np.append(right.sum() / seen.sum(), ratios(right, seen))

        return score

    def uncertainty(self, found: Classification) -> float:
        """One minus the lead of the likeliest class over the next."""
        return 1 - float(np.ptp(np.sort(np.append(found.scores, 0))[-2:]))


class ClassEvidence(Gatherer):
    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            row: dict[str, Any] = {}
            if len(sample.get("gt_label", ())) == 1 and "pred_score" in sample:
                scores, label = sample["pred_score"], int(sample["gt_label"])
                row = {"index": sample.get("sample_idx"), "label": label}
                row.update(found=int(scores.argmax()), score=float(scores.max()))
                row.update(chance=float(scores[label]))
            self.results.append(row)

    def describe(self, page: Page) -> None:
        if not (self.rows and self.classes):
            return
        counts = np.zeros((len(self.classes),) * 2, np.int64)
        for row in self.rows:
            counts[row["label"], row["found"]] += 1
        add_confusions(page, self.classes, counts, "images")
        wrong = [row for row in self.rows if row["label"] != row["found"]]
        page.cases_note = "The mistakes that gave the label the least probability. " + (
            "Such an image may be labelled wrongly." if wrong else "There are none."
        )
        for row in sorted(wrong, key=lambda row: row["chance"])[:24]:
            record = self.dataset.get_data_info(row["index"])
            try:
                image = record["img"] if "img" in record else image_of(record)
            except UserError:  # a stock data set may read other formats, or other places
                continue
            picture = ImageOps.pad(backdrop(image, _THUMBNAIL), (_THUMBNAIL,) * 2, color="white")
            label, found = self.classes[row["label"]], self.classes[row["found"]]
            caption = f"labelled {label}; predicted {found}, at {row['score']:.0%}"
            name = Path(record.get("img_path") or f"image {row['index']}").name
            page.cases.append(Case(name, caption, picture))
