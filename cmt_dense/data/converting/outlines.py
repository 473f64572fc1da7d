"""Polygons for any mask."""

from typing import Any

import cv2
import numpy as np
from scipy.spatial import KDTree

from cmt_dense.data.media.header import Size
from cmt_dense.data.patch import Patch

_SLACK = 0.015  # of a mask's side: how far a polygon may stray from its edge
_TOLERANCES = (0.6, 2)  # the least and the most of that, in pixels


def outline(mask: Any, size: Size) -> np.ndarray:
    """[points, (x, y)]. Parts and holes are joined to the rest by seams of no width."""
    if isinstance(mask, list):
        rings = [np.reshape(polygon, (-1, 2)).astype(float) for polygon in mask]
    else:
        rings = _traced(Patch.from_coco(mask, size))
    return _joined(rings)


def polygons(patch: Patch) -> list[list[float]]:
    """One for each part, with few enough points to edit. Holes are joined to their parts."""
    tolerance = np.clip(_SLACK * np.sqrt(patch.bitmap.sum()), *_TOLERANCES)
    contours, tree = _contours(patch, cv2.RETR_CCOMP)
    parts: dict[int, list[np.ndarray]] = {}
    for number, contour in enumerate(contours):
        ring = (cv2.approxPolyDP(contour, 2 * tolerance, True)[:, 0] - 1.5) / 2 + patch[:2]
        parent = int(tree[0, number, 3])
        if len(ring) > 2 and (parent < 0 or parent in parts):
            parts.setdefault(number if parent < 0 else parent, []).append(ring)
    return [_joined(rings).ravel().tolist() for rings in parts.values()]


def _joined(rings: list[np.ndarray]) -> np.ndarray:
    whole, *others = rings or [np.empty((0, 2))]
    for ring in others:
        distances, nearest = KDTree(whole).query(ring)
        start = int(np.argmin(distances))
        at, ring = int(np.asarray(nearest)[start]), np.roll(ring, -start, axis=0)
        whole = np.concatenate([whole[: at + 1], ring, ring[:1], whole[at:]])
    return whole


def _traced(patch: Patch) -> list[np.ndarray]:
    """Along the pixels' edges."""
    rings = []
    for contour in _contours(patch, cv2.RETR_LIST)[0]:
        corners = (contour[:, 0] - 1) // 2 + patch[:2]
        rings.append(corners[(corners != np.roll(corners, 1, axis=0)).any(axis=1)].astype(float))
    return [ring for ring in rings if len(ring) > 2]


def _contours(patch: Patch, mode: int) -> Any:
    """OpenCV goes through the pixels' centres, so the mask is doubled."""
    doubled = np.pad(patch.bitmap.repeat(2, axis=0).repeat(2, axis=1), 2).astype(np.uint8)
    return cv2.findContours(doubled, mode, cv2.CHAIN_APPROX_SIMPLE)
