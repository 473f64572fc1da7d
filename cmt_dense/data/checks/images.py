"""Checks that images have the size that their labels state, and do not leak between splits."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy.ndimage import morphological_gradient

from cmt_dense.data.checks.scans import Scan, scan_images
from cmt_dense.data.holdout import BY_VIDEO, group_of
from cmt_dense.data.near_copies import near_copies_among
from cmt_dense.data.problems import Problem
from cmt_dense.media.header import Size

LEAK = "Images that are also in train, and so flatter the score"
NEAR_COPY = "Images that are much like one in train, or its mirror image"
SHARED_GROUP = "Videos or groups with images in train too, which flatter the score"

_ALIKE = 6  # the most grey levels by which a copy may differ, at any cell of the thumbnail
_SHIFT = 0.15  # how far resizing may move an edge, as a share of a cell
_FLAT = 4 * _ALIKE
_STRETCH = 4096  # an image is compared with three runs of this many, so the time stays linear
_CANDIDATES = 8
_SAMPLED = 2000
_CHUNK = 512

Sizes = dict[Path, Size]  # each image, with the size that it was labelled at


def leaks(
    train: Sequence[Path], others: Sequence[Path], scans: Mapping[Path, Scan]
) -> list[Problem]:
    """Reports each of `others` that looks like a training image, even if resized or saved again."""
    train, others = ([file for file in files if file in scans] for files in (train, others))
    if not train or not others:
        return []
    known, asked = (np.stack([scans[f].thumbnail for f in files]) for files in (train, others))
    widths = [np.array([scans[f].header.stored[0] for f in files]) for files in (train, others)]
    same = set(train)
    alike = look_alikes(known, asked, widths)
    near = near_copies_among(known, asked)
    problems = []
    for row, file in enumerate(others):
        if file in same:
            problems.append(Problem(LEAK, f"{file}: is listed in both splits"))
        elif row in alike:
            problems.append(Problem(LEAK, f"{file}: looks the same as {train[alike[row]]}"))
        elif row in near:
            problems.append(Problem(NEAR_COPY, f"{file}: is much like {train[near[row]]}"))
    return problems


def shared_groups(train: Iterable[Path], val: Iterable[Path], pattern: str | None) -> list[Problem]:
    trained = {group_of(file, pattern or BY_VIDEO): file for file in train}
    held = {group_of(file, pattern or BY_VIDEO): file for file in val}
    return [
        Problem(SHARED_GROUP, f"{file}: belongs to {group}, as {trained[group]} does")
        for group, file in held.items()
        if group and group in trained
    ]


def look_alikes(
    known: np.ndarray, asked: np.ndarray, widths: Sequence[np.ndarray] = ()
) -> dict[int, int]:
    """Maps the row of each `asked` thumbnail that looks like a `known` one to the row of that.

    `widths` holds the widths of the known images and of the asked ones. A resized copy may differ
    more than the frames of a fixed camera do, so the tolerance is wider only where widths differ.
    """
    if not (len(known) and len(asked)):
        return {}
    points, queries = (each.reshape(len(each), -1).astype(np.float32) for each in (known, asked))
    mean = points.mean(axis=0)
    points = points - mean
    queries = queries - mean
    # Sorted along the axis on which they differ most, a copy lies near its original.
    axis = np.linalg.svd(points[:: len(points) // _SAMPLED + 1], full_matrices=False)[2][0]
    order = np.argsort(points @ axis)
    found = {}
    places = np.searchsorted(points[order] @ axis, queries @ axis) // _STRETCH
    for place in np.unique(places):
        nearby = order[max(0, place - 1) * _STRETCH : (place + 2) * _STRETCH]
        others = points[nearby]
        rows = np.flatnonzero(places == place)
        for chunk in np.array_split(rows, len(rows) // _CHUNK + 1):
            distances = (others**2).sum(axis=1) - 2 * queries[chunk] @ others.T
            count = min(_CANDIDATES, len(nearby))
            candidates = nearby[distances.argpartition(count - 1, axis=1)[:, :count]]
            gaps = abs(known[candidates].astype(np.int16) - asked[chunk, None])
            is_resized = widths[0][candidates] != widths[1][chunk, None] if widths else False
            excess = (gaps - _allowed(asked[chunk], np.array(is_resized))).max(axis=(2, 3))
            best = np.where(excess <= 0, gaps.sum(axis=(2, 3)), np.inf).argmin(axis=1)
            for n in np.flatnonzero(excess.min(axis=1) <= 0):
                found[int(chunk[n])] = int(candidates[n, best[n]])
    return dict(sorted(found.items()))


def _allowed(thumbnails: np.ndarray, is_resized: np.ndarray) -> np.ndarray:
    """Returns how far a copy's cells may differ, as [thumbnails, candidates, rows, columns]."""
    contrast = morphological_gradient(thumbnails, size=(1, 3, 3))[:, None]
    is_flat = np.ptp(thumbnails, axis=(1, 2)) <= _FLAT  # all flat images look alike
    allowed = _ALIKE + _SHIFT * contrast * is_resized[..., None, None]
    return np.where(is_flat[:, None, None, None], 0, allowed)


def check_images(sizes: Mapping[str, Sizes]) -> list[Problem]:
    scans, problems = scan_images(file for files in sizes.values() for file in files)
    for name, files in sizes.items():
        problems += _size_problems(files, scans)
        if name != "train" and "train" in sizes:
            problems += leaks(list(sizes["train"]), list(files), scans)
    return problems


def _size_problems(labelled: Mapping[Path, Size], scans: Mapping[Path, Scan]) -> list[Problem]:
    """Compares each image with the size that its labels were drawn at."""
    problems = []
    for file in filter(scans.__contains__, labelled):
        header = scans[file].header
        size = labelled[file]
        if size not in (header.stored, header.displayed):
            message = "{}: is {} by {}, but its labels say {} by {}"
            message = message.format(file, *header.displayed, *size)
            problems.append(Problem("Images of another size than labelled", message, fatal=True))
        elif header.was_labelled_as_stored(size):
            kind = "Photos with an EXIF rotation, read as stored, since their labels' size says so"
            problems.append(Problem(kind, str(file)))
        elif header.orientation is not None:
            problems.append(Problem("Photos with an EXIF rotation, read as displayed", str(file)))
    return problems
