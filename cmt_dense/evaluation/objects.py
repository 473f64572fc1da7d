"""Scores a detector, by its boxes or its masks."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, starmap
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from cmt_dense.evaluation.matching import (
    AREAS,
    AT_50,
    AT_75,
    IOUS,
    RECALLS,
    Matches,
    counted,
    precision_curve,
)
from cmt_dense.evaluation.scorer import ReadImage, Scorer, Suspect, WeightedScore, ratios, with_mean
from cmt_dense.evaluation.suspects import Labelled, suspects_in
from cmt_dense.structures import USUAL_THRESHOLD, Detections, Record, Sample
from cmt_dense.viz.drawing import side_by_side
from cmt_dense.viz.pages import Page

_AREA_SUFFIXES = {"all": "", "small": "_s", "medium": "_m", "large": "_l"}


class ObjectRow(NamedTuple):
    sample: Sample
    found: Detections
    matches: dict[str, Matches]  # by the kind of shape


class Tally(NamedTuple):
    objects: int
    found: int
    false: int

    @property
    def missed(self) -> int:
        return self.objects - self.found


class CocoFigure(NamedTuple):
    """One of COCO's twelve figures, which is -1 if there are no such objects."""

    key: str
    value: float
    line: str  # as pycocotools prints it


class ObjectScorer(Scorer[Detections, ObjectRow]):
    """Computes COCO's metrics for a detector.

    Args:
        kinds: The shapes to score, "bbox" or "segm" or both. Masks, if scored, give the headline.
        max_objects: The most detections of a class that count in an image.
    """

    digits = 3
    best = 1

    def __init__(
        self,
        classes: Sequence[str],
        kinds: Sequence[str] = ("bbox",),
        max_objects: float = math.inf,
    ) -> None:
        super().__init__(classes)
        self.kinds = kinds
        self.max_objects = max_objects
        self.with_masks = "segm" in kinds
        self.main_kind = "segm" if self.with_masks else "bbox"
        self.title = "mask mAP" if self.with_masks else "box mAP"

    def row(self, sample: Sample, found: Detections) -> ObjectRow:
        matches = {
            kind: Matches.of(
                _scored(sample, kind), sample.size, found, kind == "segm", self.max_objects
            )
            for kind in self.kinds
        }
        return ObjectRow(sample, found, matches)

    def curves(self, kind: str, area: int = 0) -> np.ndarray:
        """Returns precisions [classes, IOUS, RECALLS], for one range of AREAS."""
        ones = np.ones(len(self.rows))
        totals = self._objects(kind, area).sum(axis=0)
        by_class = zip(self._by_class(kind, area), totals, strict=True)
        curves = [each.precisions(ones, total) for each, total in by_class]
        return np.reshape(curves, (len(self.classes), len(IOUS), len(RECALLS)))

    def coco_figures(self, kind: str) -> list[CocoFigure]:
        """Returns COCO's twelve figures, in the order of pycocotools' summary."""
        matches = self._joined(kind)[0]
        curves = [self.curves(kind, area) for area in range(len(AREAS))]
        names = list(AREAS)
        most = int(self.max_objects)

        def figure(key: str, values: np.ndarray, ious: str, area: int, limit: int) -> CocoFigure:
            known = values[~np.isnan(values)]
            value = float(known.mean()) if known.size else -1.0
            title = (
                "Average Precision  (AP)" if key.startswith("mAP") else "Average Recall     (AR)"
            )
            where = f"IoU={ious:<9} | area={names[area]:>6} | maxDets={limit:>3}"
            return CocoFigure(key, value, f" {title} @[ {where} ] = {value:0.3f}")

        def precision(area: int) -> CocoFigure:
            return figure(
                f"mAP{_AREA_SUFFIXES[names[area]]}", curves[area], "0.50:0.95", area, most
            )

        def recall(area: int, limit: int) -> CocoFigure:
            hits = matches.hits[area].mean(axis=0) * (matches.ranks < limit)
            found = np.bincount(matches.labels, hits, len(self.classes))
            recalls = ratios(found, self._objects(kind, area).sum(axis=0))
            key = f"AR{_AREA_SUFFIXES[names[area]]}@{limit}"
            return figure(key, recalls, "0.50:0.95", area, limit)

        sized = range(1, len(AREAS))
        return [
            precision(0),
            figure("mAP_50", curves[0][:, AT_50], "0.50", 0, most),
            figure("mAP_75", curves[0][:, AT_75], "0.75", 0, most),
            *map(precision, sized),
            *(recall(0, limit) for limit in (1, 10, most)),
            *(recall(area, most) for area in sized),
        ]

    def best_threshold(self, kind: str) -> tuple[float, float]:
        """Returns the score threshold with the best F1 over all classes at IoU 0.5, and that F1."""
        matches = self._joined(kind)[0]
        matches = matches.only(~matches.ignored[0, AT_50])
        scores = matches.scores
        hits = matches.hits[0, AT_50]
        if not hits.any():
            return USUAL_THRESHOLD, 0.0
        f1 = 2 * hits.cumsum() / (np.arange(1, len(scores) + 1) + self._objects(kind).sum())
        lower = np.append(scores[1:], 0)
        best = np.where(scores > lower, f1, -1).argmax()  # no threshold can split equal scores
        # Halfway to the next score, so that rounding moves no detection across it.
        return float((scores[best] + lower[best]) / 2), float(f1[best])

    def tallies(self, kind: str, threshold: float) -> tuple[list[Tally], list[Tally]]:
        """Counts objects, hits and false detections at IoU 0.5, by image and by class."""
        matches, images = self._joined(kind)
        is_kept = (matches.scores >= threshold) & ~matches.ignored[0, AT_50]
        is_hit = matches.hits[0, AT_50]
        counts = np.zeros((len(self.rows), len(self.classes), 3), int)
        counts[..., 0] = self._objects(kind)
        np.add.at(counts, (images, matches.labels, np.where(is_hit, 1, 2)), is_kept)
        by_image, by_class = (counts.sum(axis=axis).tolist() for axis in (1, 0))
        return list(starmap(Tally, by_image)), list(starmap(Tally, by_class))

    def weighted_score(self) -> WeightedScore:
        by_class = self._by_class(self.main_kind)
        objects = self._objects(self.main_kind)

        def score(weights: np.ndarray) -> np.ndarray:
            totals = zip(by_class, weights @ objects, strict=True)
            return with_mean(np.array([each.precisions(weights, n).mean() for each, n in totals]))

        return score

    def describe(self, page: Page, read_image: ReadImage, threshold: float | None) -> None:
        from cmt_dense.evaluation.object_report import describe_objects

        describe_objects(self, page, read_image, threshold)

    def draw_tested(
        self, tested: Mapping[str, Any], image: np.ndarray, side: int, threshold: float
    ) -> Image.Image:
        size = (image.shape[1], image.shape[0])
        found = Detections.of(tested["pred_instances"], size, self.classes)
        truth = Detections.of(tested.get("gt_instances"), size, self.classes)
        return compare_objects(image, truth, found.at_threshold(threshold), side)

    def suspects(self, pairs: Iterable[tuple[Sample, Detections]]) -> Iterator[list[Suspect]]:
        return suspects_in((self.labelled(sample), found) for sample, found in pairs)

    def labels_key(self, sample: Sample) -> object:
        parts = self.labelled(sample)
        return [sorted(zip(x.names, x.boxes.round().tolist(), strict=True)) for x in parts]

    def labelled(self, sample: Sample) -> Labelled:
        objects = _scored(sample, self.main_kind)
        every = Detections.of_records(objects, sample.size, self.classes, self.with_masks)
        is_crowd = np.array([each["iscrowd"] for each in objects], bool)
        return Labelled(every.only(np.flatnonzero(~is_crowd)), every.only(np.flatnonzero(is_crowd)))

    def _objects(self, kind: str, area: int = 0) -> np.ndarray:
        """Returns [images, classes]: how many objects there are to find."""
        counts = np.zeros((len(self.rows), len(self.classes)), int)
        for image, row in enumerate(self.rows):
            objects = _scored(row.sample, kind)
            for each in compress(objects, counted(objects, area)):
                counts[image, each["category_id"]] += 1
        return counts

    def _joined(self, kind: str) -> tuple[Matches, np.ndarray]:
        return Matches.joined([row.matches[kind] for row in self.rows])

    def _by_class(self, kind: str, area: int = 0) -> list["_ClassMatches"]:
        matches, images = self._joined(kind)
        masks = (matches.labels == label for label in range(len(self.classes)))
        return [_ClassMatches(matches.only(own), images[own], area) for own in masks]


def _scored(sample: Sample, kind: str) -> list[Record]:
    """Returns the objects. One that has only a box is no mask to find, and nor is it background."""
    objects = sample.objects()
    return (
        [x | {"iscrowd": 1} if "is_box" in x else x for x in objects] if kind == "segm" else objects
    )


class _ClassMatches:
    """One class's matches, arranged so that scoring a bootstrap sample of the images is fast."""

    def __init__(self, matches: Matches, images: np.ndarray, area: int) -> None:
        self._images = images
        self._levels = [
            (np.flatnonzero(hits), np.flatnonzero(ignored))
            for hits, ignored in zip(matches.hits[area], matches.ignored[area], strict=True)
        ]

    def precisions(self, weights: np.ndarray, objects: float) -> np.ndarray:
        """Returns [IOUS, RECALLS], with each image counted `weights` times."""
        own = weights[self._images]
        made = own.cumsum()
        curves = []
        for hits, ignored in self._levels:
            skipped = np.append(0, own[ignored].cumsum())[ignored.searchsorted(hits)]
            curves.append(precision_curve(own[hits].cumsum(), made[hits] - skipped, objects))
        return np.array(curves)


def compare_objects(
    image: np.ndarray, truth: Detections, found: Detections, side: int
) -> Image.Image:
    return side_by_side({"labels": truth.draw(image, side), "predictions": found.draw(image, side)})
