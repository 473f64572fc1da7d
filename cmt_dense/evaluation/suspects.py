"""Finds the labels that a detector disagrees with, and says how."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou, nms

from cmt_dense.evaluation.matching import as_coco, overlapping
from cmt_dense.evaluation.scorer import Side, Suspect
from cmt_dense.structures import Detections, Patch

_SAME_OBJECT = 0.6  # the IoU from which two detections count as the same object
_NEAR, _MATCH, _WELL_PLACED = 0.15, 0.5, 0.8  # IoUs with a label
_LIKELY_TOO = 0.25  # the score from which a label is listed under a second kind
_LENIENCY = 2.5  # a faint detection still shows that there is something at a label


class Labelled(NamedTuple):
    objects: Detections
    crowds: Detections  # and any other ignored regions


def suspects_in(pairs: Iterable[tuple[Labelled, Detections]]) -> Iterator[list[Suspect]]:
    """Yields each image's suspects: labels that look wrong, and detections that lack a label.

    A label with no detection is suspect in proportion to the model's recall, both on that class and
    in that image.
    """
    by_image = []
    seen = Counter[str]()
    labelled = Counter[str]()
    for truth, found in pairs:
        options, unlabelled, is_seen = _candidates(truth, found)
        labelled.update(names := truth.objects.names)
        seen.update(compress(names, is_seen))
        by_image.append((names, options, unlabelled, (sum(is_seen) + 2) / (len(names) + 2)))
    for names, options, unlabelled, share_seen in by_image:
        chosen = []
        for name, (spurious, *others) in zip(names, options, strict=True):
            trust = (share_seen * (seen[name] + 1) / (labelled[name] + 1)) ** 0.5
            spurious = spurious._replace(score=spurious.score * trust)
            best, *rest = sorted([spurious, *others], key=lambda each: -each.score)
            chosen += [best, *(each for each in rest if each.score >= _LIKELY_TOO)]
        yield chosen + unlabelled


def _candidates(
    truth: Labelled, found: Detections
) -> tuple[list[list[Suspect]], list[Suspect], list[bool]]:
    """Matches one image's labels to its detections, and scores each possible error.

    Returns the suspects for each label, with `spurious` first; the detections that have no label;
    and whether each label was confidently detected.
    """
    labels = truth.objects
    sure = found.confidence()
    faint = found.confidence(_LENIENCY)
    rows = nms(torch.tensor(found.boxes), torch.tensor(sure), _SAME_OBJECT).numpy()
    ious = _ious(labels.boxes, found.boxes[rows])
    is_own = labels.labels[:, None] == found.labels[rows]
    # Match one to one, or in a dense scene a neighbour's detection would confirm a wrong label.
    claims = ious * sure[rows] * np.where(is_own, ious >= _NEAR, 0.8 * (ious >= _MATCH))
    matched = {a: b for a, b in zip(*linear_sum_assignment(-claims), strict=True) if claims[a, b]}
    options = []
    for label in range(len(labels)):
        side = _side(labels, label)
        if (column := matched.get(label)) is None:
            options.append([Suspect("spurious", 1, side, None)])
            continue
        row = rows[column]
        iou = ious[label, column]
        is_twin = _ious(found.boxes[[row]], found.boxes)[0] >= _SAME_OBJECT
        own = sure[is_twin & (found.labels == labels.labels[label])].max(initial=0)
        said = _side(found, row)
        options.append(
            [
                Suspect("spurious", 1 - faint[row] * _ramp(iou, _NEAR, 0.4), side, None),
                Suspect("class", sure[row] - own, side, said),
                Suspect(
                    "box", own * _ramp(iou, _WELL_PLACED, 0.45) * _ramp(iou, _NEAR, 0.3), side, said
                ),
            ]
        )
        if labels.patches is not None and found.patches is not None and iou >= _MATCH:
            share, region = _difference(labels.patches[label], found.patches[row])
            score = own * _ramp(share, _WELL_PLACED, 0.3)
            options[-1].append(Suspect("region", score, side, said, region))

    boxes = as_coco(found.boxes[rows])
    crowds = as_coco(truth.crowds.boxes)
    in_crowd = overlapping(boxes, crowds, [1] * len(crowds), _MATCH)
    apart = _ramp(ious.max(axis=0, initial=0), _SAME_OBJECT, 0.25)
    unlabelled = [
        Suspect("missing", sure[row] * apart[column], None, _side(found, row))
        for column, row in enumerate(rows)
        if column not in matched.values() and not in_crowd[column]
    ]
    is_seen = [n in matched and sure[rows[matched[n]]] >= 0.5 for n in range(len(labels))]
    return options, unlabelled, is_seen


def _side(objects: Detections, row: int) -> Side:
    return Side(objects.classes[objects.labels[row]], tuple(objects.boxes[row].tolist()))


def _ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (
        box_iou(*(torch.tensor(x, dtype=torch.float32) for x in (first, second)))
        .nan_to_num()
        .numpy()
    )


def _ramp(value: np.ndarray | float, zero: float, one: float) -> np.ndarray:
    return np.clip((value - zero) / (one - zero), 0, 1)


def _difference(first: Patch, second: Patch) -> tuple[float, Patch]:
    """Returns the IoU of two masks, and the region in which they differ."""
    box = Patch.joined([first, second]).box
    one = first.within(box)
    other = second.within(box)
    return (one & other).sum() / max(1, (one | other).sum()), Patch.of(one ^ other, *box[:2])
