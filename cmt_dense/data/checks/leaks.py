"""Finds the images of val and test that training has seen, or as good as seen."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from cmt_dense.data.checks.scans import Scan
from cmt_dense.data.problems import Problem
from cmt_dense.data.splits.groups import BY_VIDEO, group_of

LEAK = "Images that are also in train, and so flatter the score"
_SHARED_GROUP = "Videos or groups with images in train too, which flatter the score"

# In grey levels, at any cell of the thumbnail. Saving again or resizing moves a cell by less.
_ALIKE = 6
_FLAT = 4 * _ALIKE
_AXES, _CANDIDATES, _SAMPLED = 32, 32, 2000
_CHUNK = 1024


def leaks(
    train: Sequence[Path], others: Sequence[Path], scans: Mapping[Path, Scan]
) -> list[Problem]:
    """Those of `others` that look like a training image, even after resizing or saving again."""
    train, others = ([file for file in files if file in scans] for files in (train, others))
    if not train or not others:
        return []
    known, asked = (np.stack([scans[f].thumbnail for f in files]) for files in (train, others))
    same, alike, problems = set(train), look_alikes(known, asked), []
    for row, file in enumerate(others):
        if file in same:
            problems.append(Problem(LEAK, f"{file}: is listed in both splits"))
        elif row in alike:
            problems.append(Problem(LEAK, f"{file}: looks the same as {train[alike[row]]}"))
    return problems


def shared_groups(train: Iterable[Path], val: Iterable[Path], pattern: str | None) -> list[Problem]:
    trained = {group_of(file, pattern or BY_VIDEO): file for file in train}
    held = {group_of(file, pattern or BY_VIDEO): file for file in val}
    return [
        Problem(_SHARED_GROUP, f"{file}: belongs to {group}, as {trained[group]} does")
        for group, file in held.items()
        if group and group in trained
    ]


def look_alikes(known: np.ndarray, asked: np.ndarray) -> dict[int, int]:
    """For each thumbnail of `asked` that looks like one of `known`, the rows of the two."""
    if not (len(known) and len(asked)):
        return {}
    # Frames of a fixed camera differ in a few cells, and these axes keep just those differences.
    known, rows = np.unique(known.reshape(len(known), -1), axis=0, return_index=True)
    asked, sample = asked.reshape(len(asked), -1), known[:: len(known) // _SAMPLED + 1]
    axes = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False)[2][:_AXES].T
    tree, reach, found = KDTree(known @ axes), (_ALIKE + 1) * known.shape[1] ** 0.5, {}
    for start in range(0, len(asked), _CHUNK):
        chunk = asked[start : start + _CHUNK]
        near = tree.query(chunk @ axes, _CANDIDATES, eps=2, distance_upper_bound=3 * reach)[1]
        near = near.clip(max=len(known) - 1)
        gaps = abs(known[near].astype(np.int16) - chunk[:, None]).max(axis=2)
        # Nearly flat images all look alike.
        allowed = np.where(np.ptp(chunk, axis=1) > _FLAT, _ALIKE, 0)
        for row in np.flatnonzero(gaps.min(axis=1) <= allowed).tolist():
            found[start + row] = int(rows[near[row, gaps[row].argmin()]])
    return found
