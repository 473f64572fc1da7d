"""Sorts a detector's mistakes into kinds, and finds the AP that each costs, as TIDE does.

See Bolya et al., 2020. All of it is at an IoU of 0.5.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cmt_dense.evaluation.matching import average_precision, greedy_matches, overlapping
from cmt_dense.media.header import Size
from cmt_dense.structures import Record, compressed

_NEAR = 0.1
_MATCH = 0.5
HIT = "hit"
MISSED = "missed"
KINDS = {
    "class": "Right place, wrong class",
    "place": "Right class, badly placed",
    "both": "Wrong class and badly placed",
    "duplicate": "Found twice",
    "background": "Found where nothing is labelled",
    MISSED: "Missed",
}


class Verdict(NamedTuple):
    """Whether one detection is a hit and, if not, which kind of mistake it is."""

    image: Any
    category: int
    score: float
    kind: str  # HIT, or one of KINDS
    target: Record | None  # the object that it is about


def verdicts_on(
    rows: Iterable[Record], objects: Iterable[Record], sizes: Mapping[Any, Size], masks: bool
) -> list[Verdict]:
    """Returns a verdict on each detection, highest score first, except for those on a crowd.

    `rows` are COCO results, and `objects` are COCO annotations.
    """
    by_image: dict[Any, tuple[list[Record], list[Record]]] = defaultdict(lambda: ([], []))
    for side, listed in enumerate((sorted(rows, key=lambda row: -row["score"]), objects)):
        for each in listed:
            by_image[each["image_id"]][side].append(each)
    found = (
        v
        for key in sizes
        for v in _verdicts_in_image(*by_image[key], sizes[key] if masks else None)
    )
    return sorted(found, key=lambda verdict: -verdict.score)


def _verdicts_in_image(
    rows: Sequence[Record], objects: Sequence[Record], size: Size | None
) -> Iterator[Verdict]:
    made, labelled = (
        [compressed(x["segmentation"], size) if size else x["bbox"] for x in side]
        for side in (rows, objects)
    )
    crowds = [int(each["iscrowd"]) for each in objects]
    near = overlapping(made, labelled, crowds, _NEAR)
    own = [
        [pair for pair in pairs if objects[pair[1]]["category_id"] == row["category_id"]]
        for row, pairs in zip(rows, near, strict=True)
    ]
    (taken,) = greedy_matches(own, crowds, crowds, [_MATCH])
    for row, pairs, same, hit in zip(rows, near, own, taken, strict=True):
        if hit >= 0 and crowds[hit]:
            continue
        iou, nearest = max((p for p in same if not crowds[p[1]]), default=(0, None))
        others = (p for p in pairs if p not in same and not crowds[p[1]])
        other_iou, other = max(others, default=(0, None))
        if hit >= 0:
            kind = HIT
            nearest = hit
        elif _NEAR <= iou < _MATCH:
            kind = "place"
        elif other_iou >= _MATCH:
            kind = "class"
            nearest = other
        else:
            kind = "duplicate" if iou else "both" if other_iou else "background"
            nearest = None
        target = None if nearest is None else objects[nearest]
        yield Verdict(row["image_id"], row["category_id"], row["score"], kind, target)


def gains(verdicts: Sequence[Verdict], objects: Sequence[Record]) -> dict[str, float]:
    """Returns the AP50 that fixing all mistakes of each kind would add. `objects` has no crowds."""
    counts = Counter(each["category_id"] for each in objects)
    before = _mean_precision([(v.category, v.kind == HIT) for v in verdicts], counts)
    after = {}
    for kind in KINDS:
        found = {v.target["id"] for v in verdicts if v.kind == HIT and v.target}
        mended = []
        for verdict in verdicts:
            if verdict.kind != kind:
                mended.append((verdict.category, verdict.kind == HIT))
            elif verdict.target and verdict.target["id"] not in found:
                found.add(verdict.target["id"])
                mended.append((verdict.target["category_id"], True))
        wanted = counts
        if kind == MISSED:
            noticed = {v.target["id"] for v in verdicts if v.target}
            wanted = Counter({key: 0 for key in counts})
            wanted.update(each["category_id"] for each in objects if each["id"] in noticed)
        after[kind] = _mean_precision(mended, wanted)
    return {kind: max(0, value - before) for kind, value in after.items()}


def _mean_precision(detections: Sequence[tuple[int, bool]], counts: Mapping[int, int]) -> float:
    categories, hits = np.array(detections, int).reshape(-1, 2).T
    figures = []
    for category, count in counts.items():
        made = np.flatnonzero(hits[categories == category]) + 1
        # Removing the missed objects can empty a class. It then scores 1 if it has no detections.
        is_clean = category not in categories
        figures.append(
            average_precision(np.arange(len(made)) + 1, made, count) if count else float(is_clean)
        )
    return float(np.mean(figures)) if figures else 0


def confusions(
    verdicts: Sequence[Verdict], objects: Sequence[Record], categories: Sequence[int]
) -> np.ndarray:
    """Returns the confusion matrix [labelled, predicted], with the background last.

    Each object and each detection counts once.
    """
    place = {category: number for number, category in enumerate(categories)}
    counts = np.zeros((len(place) + 1,) * 2, int)
    left = {each["id"]: each for each in objects}
    for verdict in sorted(verdicts, key=lambda each: each.kind != HIT):
        is_on_it = verdict.target and verdict.kind in (HIT, "class")
        taken = left.pop(verdict.target["id"], None) if verdict.target and is_on_it else None
        counts[place[taken["category_id"]] if taken else -1, place[verdict.category]] += 1
    for each in left.values():
        counts[place[each["category_id"]], -1] += 1
    return counts
