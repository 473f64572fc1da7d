from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cmt_dense import UserError
from cmt_dense.data.splits.holdout import Holdout


def draw(names, seed=0, share=0.2):
    files = [Path(name) for name in names]
    return Holdout.draw(files, files, seed, share)


def held_out(holdout, names):
    return {name for name in names if holdout.side_of(name) == "val"}


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(count=st.integers(2, 60), share=st.floats(0.01, 0.99), seed=st.integers(0, 99))
def test_the_share_is_met_and_neither_side_is_empty(count, share, seed):
    names = [f"{number}.jpg" for number in range(count)]
    holdout = Holdout.from_config(draw(names, seed, share).to_config())
    assert len(held_out(holdout, names)) == min(max(1, round(share * count)), count - 1)
    assert holdout == draw(reversed(names), seed, share)
    assert holdout.was_drawn_from([*names, "new.jpg"])
    assert not holdout.was_drawn_from(f"other {name}" for name in names)


def test_the_seed_decides():
    names = [f"{number}.jpg" for number in range(50)]
    assert held_out(draw(names, 0), names) != held_out(draw(names, 1), names)


def test_roboflows_augmented_copies_stay_together():
    names = [f"{photo}_jpg.rf.{copy:032x}.jpg" for photo in range(10) for copy in range(3)]
    val = held_out(draw(names), names)
    assert (len(val), len({name.split("_")[0] for name in val})) == (6, 2)


def test_identical_files_stay_together():
    names = [f"{number}.jpg" for number in range(40)]
    for number, name in enumerate(names):
        Path(name).write_text(str(number % 20))
    val = held_out(draw(names, share=0.5), names)
    assert val
    assert not {Path(n).read_text() for n in val} & {Path(n).read_text() for n in {*names} - val}


def test_one_image_cannot_be_split():
    with pytest.raises(UserError, match="too few distinct labelled images"):
        draw(["only.jpg"])
