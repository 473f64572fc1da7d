"""The parts of a detector's report that say what to mend next."""

from pathlib import Path

import pytest

import cmt_dense
from cmt_dense.evaluation import mistakes

BOXES = [[40 * n, 0, 20, 20] for n in range(4)]
OBJECTS = [
    dict(id=n + 1, image_id=1, category_id=1 + n // 2, bbox=box, iscrowd=0)
    for n, box in enumerate(BOXES)
]


def judged(*extra, without_first=False):
    rows = [{**each, "score": 0.5} for each in OBJECTS[without_first:]]
    rows += [dict(image_id=1, category_id=c, bbox=box, score=0.9) for c, box in extra]
    return mistakes.verdicts_on(rows, OBJECTS, {1: (200, 200)}, masks=False)


@pytest.mark.parametrize(
    ("kind", "extra", "without_first", "gain"),
    [
        ("missed", [], True, 0.25),
        ("place", [(1, [10, 0, 20, 20])], True, 0.375),
        ("class", [(2, BOXES[0])], True, 0.25 + 1 / 6),
        ("both", [(2, [10, 0, 20, 20])], False, 1 / 6),
        ("background", [(1, [0, 90, 20, 20])], False, 1 / 6),
        ("duplicate", [(1, BOXES[0])], False, 1 / 12),
    ],
)
def test_a_mistake_costs_under_its_own_kind_alone(kind, extra, without_first, gain):
    gains = mistakes.gains(judged(*extra, without_first=without_first), OBJECTS)
    assert gains == pytest.approx(dict.fromkeys(mistakes.KINDS, 0) | {kind: gain}, abs=0.005)


def test_the_matrix_counts_each_object_and_each_detection_once():
    verdicts = judged((2, BOXES[0]), (2, BOXES[1]), (1, [0, 90, 9, 9]), without_first=True)
    assert mistakes.confusions(verdicts, OBJECTS, [1, 2]).tolist() == [
        [1, 1, 0],
        [0, 2, 0],
        [1, 1, 0],
    ]
    assert mistakes.confusions([], OBJECTS, [1, 2])[:, -1].tolist() == [2, 2, 0]


@pytest.mark.parametrize("learned", ["detection", "instance"], indirect=True)
def test_the_report_has_them(learned):
    cmt_dense.evaluate(learned[0], data=learned[1], work_dir="tested")
    page = Path("tested/report.html").read_text()
    for part in ("AP lost to each kind", "Counts per image", "<bdi>background</bdi>"):
        assert part in page
