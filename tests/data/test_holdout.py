from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cmt_dense.data.holdout import Holdout, group_of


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
    assert holdout.likeness([*names, "new.jpg"]) == 1
    assert not holdout.likeness(f"other {name}" for name in names)


def test_the_seed_decides():
    names = [f"{number}.jpg" for number in range(50)]
    assert held_out(draw(names, 0), names) != held_out(draw(names, 1), names)


def test_roboflows_augmented_copies_stay_together():
    names = [f"{photo}_jpg.rf.{copy:032x}.jpg" for photo in range(10) for copy in range(3)]
    val = held_out(draw(names), names)
    assert (len(val), len({name.split("_")[0] for name in val})) == (6, 2)


def test_bundles_stay_together():
    files = [Path(f"{number}.jpg") for number in range(40)]
    bundles = {file: files[number % 20] for number, file in enumerate(files)}
    holdout = Holdout.draw(files, files, 0, 0.5, bundles=bundles)
    val = held_out(Holdout.from_config(holdout.to_config()), files)
    assert (len(val), len({bundles[file] for file in val})) == (20, 10)


@pytest.mark.parametrize(
    ("first", "second", "other"),
    [
        ("IMG_22_MOV-1_jpg.rf." + "a" * 32, "IMG_22_MOV-30_jpg.rf." + "b" * 32, "IMG_23_MOV-1"),
        ("reef_frame_0001", "Reef_frame_0950", "kelp_frame_0001"),
        ("reef/images/frame_000001", "reef/images/frame_000002", "kelp/images/frame_000001"),
        ("video1_0001", "video1_0002", "video2_0001"),
        ("clip_07/000001", "clip_07/000002", "clip_08/000001"),
        ("a.mp4_000120", "a.mp4_000150", "b.mp4_000120"),
    ],
)
def test_frames_are_known_by_their_names(first, second, other):
    one, two, three = (group_of(Path(f"data/{name}.jpg")) for name in (first, second, other))
    assert one == two != three
    assert None not in (one, three)


@pytest.mark.parametrize("name", ["IMG_0001", "cat/cat_12", "david_3", "mainframe_7", "2024-05-01"])
def test_ordinary_photos_are_no_frames(name):
    assert group_of(Path(f"data/{name}.jpg")) is None


def test_a_long_video_does_not_swell_val():
    names = [f"long_frame_{n}.jpg" for n in range(80)]
    names += [f"clip{video}_{n}.jpg" for video in range(10) for n in range(2)]
    assert {len(held_out(draw(names, seed, 0.1), names)) for seed in range(20)} == {10}
