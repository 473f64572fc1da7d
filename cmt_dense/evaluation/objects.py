"""Holds a detector's answers against the labels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import entr

from cmt_dense.data.labels.objects import compressed
from cmt_dense.evaluation.matching import as_coco, average_precision, greedy_matches, overlapping
from cmt_dense.evaluation.scorer import Judge, Scorer, Suspect, with_mean
from cmt_dense.evaluation.suspects import Labelled, sureness, suspects_in
from cmt_dense.structures import Detections, Patch

Pairs = Iterable[tuple[Labelled, Detections]]

_IOUS = np.linspace(0.5, 0.95, 10)
_FAINT = 0.1  # a sureness; a detector keeps many such guesses, whose doubts would add up


class _Matched(NamedTuple):
    """Detections, along the last axis."""

    images: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    hits: np.ndarray  # [IoU thresholds, detections]
    in_crowd: np.ndarray  # likewise


class ObjectJudge(Judge[Labelled, Detections]):
    digits = 3

    def __init__(self, with_masks: bool) -> None:
        self.with_masks, self.title = with_masks, "mask mAP" if with_masks else "box mAP"

    def coarser(self) -> "ObjectJudge":
        return ObjectJudge(with_masks=False)

    def truth_in(self, record: Mapping[str, Any], classes: Sequence[str]) -> Labelled:
        size, listed = (record["width"], record["height"]), record["instances"]
        boxes = np.array([each["bbox"] for each in listed], float).reshape(-1, 4)
        labels = np.array([each["bbox_label"] for each in listed], int)
        masks = [compressed(each["mask"], size) for each in listed] if self.with_masks else None
        patches = None if masks is None else [Patch.from_coco(mask, size) for mask in masks]
        every = Detections(size, classes, boxes, labels, None, patches)
        is_crowd = np.array([each["ignore_flag"] for each in listed], bool)
        return Labelled(*(every.only(np.flatnonzero(is_crowd == flag)) for flag in (False, True)))

    def essence(self, truth: Labelled) -> object:
        return [sorted(zip(x.names, x.boxes.round().tolist(), strict=True)) for x in truth]

    def suspects(self, pairs: Pairs) -> Iterator[list[Suspect]]:
        return suspects_in(pairs)

    def scorer(self, pairs: Pairs, classes: Sequence[str]) -> Scorer:
        counts, parts = [], []
        for image, (truth, found) in enumerate(pairs):
            counts.append(np.bincount(truth.objects.labels, minlength=len(classes)))
            parts.append(self._matched(image, truth, found))
        every = _Matched(*(np.concatenate(x, axis=-1) for x in zip(*parts, strict=True)))
        order, objects = np.argsort(-every.scores, kind="stable"), np.array(counts, float)
        by_class = [_Curves(every, order[every.labels[order] == n]) for n in range(len(classes))]

        def score(weights: np.ndarray) -> np.ndarray:
            totals = zip(by_class, weights @ objects, strict=True)
            return with_mean(np.array([each.mean(weights, total) for each, total in totals]))

        return score

    def uncertainty(self, found: Detections) -> float:
        """The bits of doubt about whether each detection is an object, added up."""
        sure = sureness(found)
        return float((entr(sure) + entr(1 - sure))[sure >= _FAINT].sum() / np.log(2))

    def _matched(self, image: int, truth: Labelled, found: Detections) -> _Matched:
        scores = (
            found.mask_scores if self.with_masks and found.mask_scores is not None else found.scores
        )
        assert scores is not None
        order = np.argsort(-scores, kind="stable")
        found, labels = found.only(order), np.concatenate([x.labels for x in truth])
        crowds = [0] * len(truth.objects) + [1] * len(truth.crowds)
        shapes = [shape for each in truth for shape in self._shapes(each)]
        pairs = [
            [pair for pair in near if labels[pair[1]] == label]
            for near, label in zip(
                overlapping(self._shapes(found), shapes, crowds, _IOUS[0]),
                found.labels,
                strict=True,
            )
        ]
        taken = greedy_matches(pairs, crowds, crowds, _IOUS.tolist())
        in_crowd = taken >= len(truth.objects)
        return _Matched(
            np.full(len(found), image),
            found.labels,
            scores[order],
            (taken >= 0) & ~in_crowd,
            in_crowd,
        )

    def _shapes(self, objects: Detections) -> list[Any]:
        if not self.with_masks:
            return as_coco(objects.boxes)
        return [patch.to_coco(objects.size) for patch in objects.patches or ()]


class _Curves:
    """One class's detections, the surest first, kept so that a resampling takes little time."""

    def __init__(self, every: _Matched, rows: np.ndarray) -> None:
        self._images = every.images[rows]
        self._levels = [
            (np.flatnonzero(hits), np.flatnonzero(in_crowd))
            for hits, in_crowd in zip(every.hits[:, rows], every.in_crowd[:, rows], strict=True)
        ]

    def mean(self, weights: np.ndarray, objects: float) -> float:
        own, total = weights[self._images], 0.0
        made = own.cumsum()
        for hits, in_crowd in self._levels:
            skipped = np.append(0, own[in_crowd].cumsum())[in_crowd.searchsorted(hits)]
            total += average_precision(own[hits].cumsum(), made[hits] - skipped, objects)
        return total / len(self._levels)
