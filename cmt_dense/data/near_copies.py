"""Finds images that show nearly the same, such as a video's frames, by their thumbnails."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cmt_dense.data.checks.scans import thumbnails_of
from cmt_dense.data.holdout import identical

# The correlation that links any two images, and two whose names follow one another. A later pair
# is tried where the one before would join nearly all the images.
_LEVELS = ((0.9, 0.7), (0.96, 0.9), (0.99, 0.98))
NEAR = _LEVELS[1][0]
_DOMINANT = 0.75  # of the images, or of those of a class
_ENOUGH = 0.4  # of the images, from which to draw a val split
_FEWEST = 4  # images of a class, to be worth protecting
_STRETCHES = 5
_FAINT = 1.0  # grey levels of detail, below which an image is blank
_NOISE = 2  # grey levels
_STILL = 0.6  # of a thumbnail, not counting a plain black or white
_BLOCK = 2048  # an image is compared with three blocks, so the time stays linear
_NEIGHBOURS = 3
_AXES = 2


def details_of(thumbnails: np.ndarray) -> np.ndarray:
    """Returns unit vectors whose products are correlations, without the light's broad gradient."""
    levels = thumbnails.astype(np.float32)
    rows = (levels - gaussian_filter(levels, (0, 2, 2))).reshape(len(levels), -1)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.where(lengths > _FAINT * rows.shape[1] ** 0.5, rows / lengths.clip(min=1), 0)


def nearest(known: np.ndarray, asked: np.ndarray, count: int = 1) -> Iterator[np.ndarray]:
    """Yields arrays of (row of `asked`, row of `known`, correlation), for each one's likest.

    Sorted along an axis on which the images differ much, a near copy lies near its original.
    """
    axes = np.linalg.svd(known[:: len(known) // _BLOCK + 1], full_matrices=False)[2]
    for axis in axes[: 1 if len(known) <= 2 * _BLOCK else _AXES]:
        order = np.argsort(known @ axis)
        blocks = np.searchsorted(known[order] @ axis, asked @ axis) // _BLOCK
        for block in np.unique(blocks):
            nearby = order[max(0, block - 1) * _BLOCK : (block + 2) * _BLOCK]
            own = np.flatnonzero(blocks == block)
            for rows in np.array_split(own, len(own) // _BLOCK + 1):
                products = asked[rows] @ known[nearby].T
                for _ in range(min(count, len(nearby))):
                    best = np.arange(len(rows)), products.argmax(axis=1)
                    yield np.c_[rows, nearby[best[1]], products[best]]
                    products[best] = -1


def near_copies_among(known: np.ndarray, asked: np.ndarray) -> dict[int, int]:
    """Maps each `asked` thumbnail that is nearly a `known` one, or its mirror image, to that."""
    if not (len(known) and len(asked)):
        return {}
    both = np.concatenate([asked, asked[:, :, ::-1]])
    links = np.concatenate(list(nearest(details_of(known), details_of(both))))
    links = links[np.argsort(links[:, 2])]
    return dict(sorted({int(a) % len(asked): int(b) for a, b, r in links if r >= NEAR}.items()))


def bundles_of(
    files: Iterable[Path], classes: Mapping[Path, Collection[str]]
) -> tuple[list[list[Path]], set[Path]]:
    """Returns the groups of images that belong on one side of a split, and images to train on.

    A group that holds most of a class is trained on. If too little else is left, as with a fixed
    camera, it is split by a stricter likeness, or at last into stretches of following names.
    """
    files = sorted({*files}, key=_in_counting_order)
    readable, thumbnails = thumbnails_of(files)
    links = _links(readable, thumbnails) if len(readable) > 1 else np.empty((0, 4))
    pairs, likeness, is_next = links[:, :2].astype(int), links[:, 2], links[:, 3] > 0
    totals = Counter(name for file in readable for name in classes.get(file, ()))

    def is_dominant(group: Sequence[Path]) -> bool:
        counts = Counter(name for file in group for name in classes.get(file, ()))
        has_class = any(_FEWEST <= n > _DOMINANT * totals[name] for name, n in counts.items())
        return has_class or _FEWEST <= len(group) > _DOMINANT * len(readable)

    bundles = identical(files)
    is_open = np.ones(len(readable), bool)
    for anywhere, beside in _LEVELS:
        is_linked = (likeness >= np.where(is_next, beside, anywhere)) & is_open[pairs].all(axis=1)
        dominant: list[list[Path]] = []
        for rows in _components(pairs[is_linked], len(readable)):
            group = [readable[row] for row in rows]
            (dominant if is_dominant(group) else bundles).append(group)
        trained = {file for group in dominant for file in group}
        if len(trained) <= (1 - _ENOUGH) * len(readable):
            return bundles + dominant, trained
        is_open = np.array([file in trained for file in readable])
    for group in dominant:
        length = -(-len(group) // _STRETCHES)
        bundles += [group[start : start + length] for start in range(0, len(group), length)]
    return bundles, set()


def _links(files: Sequence[Path], thumbnails: np.ndarray) -> np.ndarray:
    """Returns rows of (image, image, correlation, whether their names follow one another)."""
    details = details_of(thumbnails)
    alike = np.concatenate(list(nearest(details, details, _NEIGHBOURS + 1)))
    mirrored = np.concatenate(list(nearest(details, details_of(thumbnails[:, :, ::-1]))))
    mirrored = mirrored[mirrored[:, 2] >= NEAR]
    found = np.pad(np.concatenate([alike, mirrored]), ((0, 0), (0, 1)))
    series = [re.sub(r"\d+(?=\D*$)", "", str(file.with_suffix(""))) for file in files]
    if not len(rows := np.flatnonzero(np.equal(series[1:], series[:-1]))):
        return found
    # A camera that pans moves the whole picture, so the next frame may match a cell away.
    inner = details_of(thumbnails[rows, 1:-1, 1:-1])
    shifted = (
        details_of(np.roll(thumbnails[rows + 1], shift, (1, 2))[:, 1:-1, 1:-1])
        for shift in ((0, 0), (0, 1), (0, -1), (1, 0), (-1, 0))
    )
    best = np.max([(inner * each).sum(axis=1) for each in shifted], axis=0)
    # Before a camera that stands still, large things may move while the rest stays as it is.
    this, following = thumbnails[rows].astype(int), thumbnails[rows + 1]
    is_same = (abs(this - following) <= _NOISE) & (this > _NOISE) & (this < 255 - _NOISE)
    best = np.where(is_same.mean(axis=(1, 2)) > _STILL, np.maximum(best, np.mean(_LEVELS[0])), best)
    return np.concatenate([found, np.c_[rows, rows + 1, best, np.ones(len(rows))]])


def _components(pairs: np.ndarray, count: int) -> list[list[int]]:
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    groups = defaultdict(list)
    for row, label in enumerate(connected_components(graph, directed=False)[1] if count else ()):
        groups[label].append(row)
    return [rows for rows in groups.values() if len(rows) > 1]


def _in_counting_order(file: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), str(file))
