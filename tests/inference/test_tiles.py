"""A faultless stand-in takes the model's place, so every error is the tiling's."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as rle

from cmt_dense.inference.tiling import Tiling
from cmt_dense.structures import Detections, Patch, Segmentation
from cmt_dense.tasks import task_named

TILING = Tiling((64, 48), (1, 1), 0.25)
seeded = settings(max_examples=60, derandomize=True, deadline=None)


def find_objects(image, with_masks):
    """Each value but 0 is one object."""
    values = np.setdiff1d(image, 0)
    patches = [Patch.of(image == value) for value in values]
    boxes = np.array([patch.box for patch in patches], float).reshape(-1, 4)
    scores, size = 1 - values / 1000, image.shape[::-1]
    return Detections(size, "ab", boxes, values % 2, scores, patches if with_masks else None)


def tiled(task, image, predict):
    return TILING.predict(task_named(task), lambda crops, _: map(predict, crops), image)


def scene(seed):
    """Rectangles that do not overlap, from specks to larger than a tile."""
    random, image = np.random.default_rng(seed), np.zeros((170, 230), int)
    for value in range(1, 80):
        height, width = random.integers(3, 110 if value < 4 else 30, 2)
        top, left = random.integers(0, (170 - height, 230 - width))
        place = image[top : top + height, left : left + width]
        if not place.any():
            place[:] = value
    return image


@pytest.mark.parametrize("with_masks", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_objects_across_seams_come_out_once_and_whole(seed, with_masks):
    image = scene(seed)
    found = tiled("detection", image, partial(find_objects, with_masks=with_masks))
    expected = find_objects(image, with_masks)
    np.testing.assert_array_equal(found.scores, expected.scores)
    # A tile's own view stands where it misses no more than a sliver.
    sides = np.tile(expected.boxes[:, 2:] - expected.boxes[:, :2], 2)
    assert (abs(found.boxes - expected.boxes) <= 0.05 * sides).all()
    for row in range(len(found) * with_masks):
        assert (found.mask(row) != expected.mask(row)).sum() <= 0.1 * expected.mask(row).sum()


def test_a_long_slanted_mask_is_joined_and_its_neighbour_stays_apart():
    rows, columns = np.indices((170, 230))
    image = 2 * (abs(columns - rows - 10) < 4) + 4 * (abs(columns - rows - 22) < 4)
    found = tiled("instance", image, partial(find_objects, with_masks=True))
    assert len(found) == 2
    np.testing.assert_array_equal(2 * found.mask(0) + 4 * found.mask(1), image)


def test_an_empty_image_has_no_objects():
    assert (
        len(tiled("instance", np.zeros((100, 100), int), partial(find_objects, with_masks=True)))
        == 0
    )


def test_a_pixel_takes_its_label_from_a_tile_that_has_it_well_inside():
    def wrong_at_the_edges(crop):
        labels = np.pad(crop[3:-3, 3:-3], 3, constant_values=99)
        return Segmentation(range(100), labels, np.ones(crop.shape))

    image = scene(0).astype(np.uint8)
    found = tiled("semantic", image, wrong_at_the_edges)
    np.testing.assert_array_equal(found.labels[3:-3, 3:-3], image[3:-3, 3:-3])


@seeded
@given(st.integers(1, 400), st.integers(1, 400), st.floats(0, 0.5))
def test_tiles_cover_the_image_and_none_is_cut_short(width, height, overlap):
    seen = np.zeros((height, width), bool)
    for (left, top, right, bottom), *_ in Tiling((64, 48), (1, 1), overlap).tiles((width, height)):
        assert seen[top:bottom, left:right].shape == (min(48, height), min(64, width))
        seen[top:bottom, left:right] = True
    assert seen.all()


@seeded
@given(arrays(bool, st.tuples(st.integers(1, 6), st.integers(1, 6))))
def test_a_patch_gives_the_runs_that_pycocotools_does(bitmap):
    expected = rle.encode(np.asfortranarray(bitmap, np.uint8))["counts"].decode()
    assert Patch.of(bitmap).to_coco(bitmap.shape[::-1])["counts"] == expected
