"""Which detections found an object, at an IoU of 0.5, and the score threshold that follows."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from cmt_dense.runs.model_card import USUAL_THRESHOLD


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
