"""Training, scoring and checking give what release 91acb4a gave. pin.py recorded that."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import read
from tests.released import pin

PINNED = read(Path(__file__).with_name("91acb4a") / "pinned.json")

pytestmark = pytest.mark.parametrize("task", pin.TASKS)


@pytest.fixture
def release():
    return shutil.copytree(pin.FIRST_RELEASE, Path("release").resolve())


def test_a_seeded_training_gives_the_same_weights(task, release):
    # Processors round differently, and some run Muon in bfloat16.
    expected = PINNED[task]["seeded_weights"]
    assert pin.seeded_weights(task, release) == pytest.approx(expected, rel=5e-3)


def test_an_evaluation_gives_the_same_figures_and_tables(task, release):
    found, expected = pin.evaluation(task, release), PINNED[task]["evaluation"]
    assert found["metrics"] == pytest.approx(expected["metrics"], rel=2e-3)
    for cell, pinned in zip(found["cells"], expected["cells"], strict=True):
        assert cell == pinned or float(cell) == pytest.approx(float(pinned), rel=0.02)


def test_compare_and_review_give_the_same_results(task, release):
    found, expected = pin.inspection(task, release), PINNED[task]["inspection"]
    assert found["scores"].keys() == expected["scores"].keys()
    for name, figures in expected["scores"].items():
        assert found["scores"][name] == pytest.approx(figures, rel=2e-3), name
    for suspect, pinned in zip(found["suspects"], expected["suspects"], strict=True):
        assert suspect == pytest.approx(pinned, abs=5e-3)


def test_a_check_gives_the_same_report(task, release):
    assert pin.check_report(task, release) == PINNED[task]["check_report"]
