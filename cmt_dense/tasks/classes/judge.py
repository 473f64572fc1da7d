"""Holds a classifier's answers against the labels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cmt_dense.data.predictions import Classification
from cmt_dense.tasks.judging import Judge, Scorer, Side, Suspect, ratios

Pairs = Iterable[tuple[str, Classification]]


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
