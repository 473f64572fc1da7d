"""What each task holds against its labels, on predictions that are known to be right."""

from pathlib import Path

import numpy as np
import pytest

from cmt_dense.evaluation.evaluator import SCORERS
from cmt_dense.structures import Classification, Detections, Patch, Sample, Segmentation

CLASSES = ("a", "b")
GRID = [[x, y, x + 20, y + 20] for x in (0, 40, 80) for y in (0, 40, 80)]


def objects(boxes, labels=None, scores=None, patches=None):
    boxes = np.array(boxes, float).reshape(-1, 4)
    labels = np.array(labels or [0] * len(boxes), int)
    scores = None if scores is None else np.broadcast_to(scores, len(boxes)) * 1.0
    return Detections((200, 200), CLASSES, boxes, labels, scores, patches, threshold=0.4)


def labelled(boxes, labels=None, crowds=(), patch=None):
    rows = [(box, label, 0) for box, label in zip(boxes, labels or [0] * len(boxes), strict=True)]
    records = [
        dict(bbox=[x, y, right - x, bottom - y], category_id=label, iscrowd=crowd, area=400)
        | dict(segmentation=patch and patch.to_coco((200, 200)))
        for (x, y, right, bottom), label, crowd in [*rows, *((box, 0, 1) for box in crowds)]
    ]
    return Sample(Path("a.png"), (200, 200), records.copy)


def sure_suspects(task, truth, found):
    (listed,) = SCORERS[task](CLASSES).suspects([(truth, found)])
    return [each for each in listed if each.score > 0.5]


@pytest.mark.parametrize(
    ("boxes", "labels", "kind", "place"),
    [
        (GRID, None, None, None),
        (GRID[1:], None, "missing", GRID[0]),
        (GRID, [1] + [0] * 8, "class", GRID[0]),
        ([[8, 2, 28, 22], *GRID[1:]], None, "box", [8, 2, 28, 22]),
        ([[150, 150, 170, 170], *GRID], None, "spurious", [150, 150, 170, 170]),
        ([[1, 1, 21, 21], *GRID], None, "spurious", [1, 1, 21, 21]),  # labelled twice
    ],
)
def test_each_kind_of_wrong_box_is_named_alone(boxes, labels, kind, place):
    truth = labelled(boxes, labels)
    found = sure_suspects("detection", truth, objects(GRID, scores=0.9))
    said = [(each.kind, list((each.labelled or each.predicted).box)) for each in found]
    assert said == [(kind, place)] * bool(kind)


def test_an_object_in_a_crowd_is_not_missing():
    truth = labelled([], crowds=[[0, 0, 110, 110]])
    assert sure_suspects("detection", truth, objects(GRID, scores=0.9)) == []


def test_labels_of_a_class_that_the_model_never_finds_are_not_blamed():
    truth = labelled(GRID)
    assert sure_suspects("detection", truth, objects([], scores=0)) == []


def test_a_wrong_mask_in_the_right_box_is_a_region():
    whole, corner = np.ones((20, 20), bool), np.tri(20, dtype=bool) & np.tri(20, k=-9, dtype=bool)
    truth = labelled(GRID[:1], patch=Patch.of(corner))
    found = objects(GRID[:1], scores=0.9, patches=[Patch.of(whole)])
    (suspect,) = sure_suspects("instance", truth, found)
    assert suspect.kind == "region"
    assert np.array_equal(suspect.region.within(GRID[0]), ~corner)


def test_a_wrong_area_is_a_region_and_a_shifted_outline_is_none():
    right = np.zeros((300, 300), np.uint8)
    right[:, 150:] = 1
    labels = np.roll(right, 1, axis=1)
    labels[20:80, 30:90], labels[200:, 200:] = 1, 255
    found = Segmentation(CLASSES, right, confidence=np.full((3, 3), 0.95, np.float32))
    truth = Sample(Path("a.png"), (300, 300), mask=lambda: Segmentation(CLASSES, labels))
    ((suspect,),) = SCORERS["semantic"](CLASSES).suspects([(truth, found)])
    assert (suspect.labelled, suspect.predicted.name) == (("b", (30, 20, 90, 80)), "a")


@pytest.mark.parametrize(
    ("task", "make"),
    [
        ("detection", lambda p: objects(GRID, scores=0.8 * p)),
        ("semantic", lambda p: Segmentation(CLASSES, np.zeros((2, 2)), confidence=np.full(1, p))),
        ("classification", lambda p: Classification(CLASSES, np.array([p, 1 - p]))),
    ],
)
def test_doubt_ranks_an_image_higher(task, make):
    unsure, fair, sure = (make(p).uncertainty() for p in (0.5, 0.8, 1.0))
    assert unsure > fair > sure >= 0
