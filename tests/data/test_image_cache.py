"""The cache of decoded images gives back what it was given, wherever it keeps that."""

import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader

from cmt_dense.data.mm import image_cache
from cmt_dense.data.mm.image_cache import ImageCache

BYTES = 10_000


def image(index):
    return np.random.default_rng(index).integers(0, 256, BYTES, np.uint8)


def kept(cache, indices):
    for index in indices:
        if cache.get(index) is None:
            cache.put(index, image(index), BYTES)
    return [index for index in indices if np.array_equal(cache.get(index), image(index))]


@pytest.fixture(autouse=True)
def _room_for_two_and_three(monkeypatch):
    monkeypatch.setattr(image_cache, "_MEMORY_BYTES", 2 * BYTES)
    monkeypatch.setattr(image_cache, "_FILE_BYTES", 3 * BYTES)
    monkeypatch.setattr(image_cache, "_SPARE_BYTES", 0)


def test_it_fills_the_memory_and_then_the_file():
    cache = ImageCache()
    assert kept(cache, range(9)) == [0, 1, 2, 3, 4]
    assert pickle.loads(pickle.dumps(cache)).get(3) is None


def test_it_leaves_a_nearly_full_disk_alone(monkeypatch):
    monkeypatch.setattr(image_cache, "_SPARE_BYTES", 2**60)
    assert kept(ImageCache(), range(9)) == [0, 1]


def test_a_forked_worker_has_a_file_of_its_own():
    cache = ImageCache()
    kept(cache, range(3))
    options = dict(num_workers=1, batch_size=4, multiprocessing_context="fork")
    (found,) = DataLoader([5, 6, 7, 8], collate_fn=lambda rows: kept(cache, rows), **options)
    assert found == [5, 6, 7]
    assert kept(cache, range(9)) == [0, 1, 2, 3, 4]
