"""One polygon for any mask, which is all that YOLO allows an object."""

from typing import Any

import cv2
import numpy as np
from scipy.spatial import KDTree

from cmt_dense.data.media.header import Size
from cmt_dense.data.patch import Patch


def outline(mask: Any, size: Size) -> np.ndarray:
    """[points, (x, y)]. Parts and holes are joined to the rest by seams of no width."""
    if isinstance(mask, list):
        rings = [np.reshape(polygon, (-1, 2)).astype(float) for polygon in mask]
    else:
        rings = _traced(Patch.from_coco(mask, size))
    whole, *others = rings or [np.empty((0, 2))]
    for ring in others:
        distances, nearest = KDTree(whole).query(ring)
        start = int(np.argmin(distances))
        at, ring = int(np.asarray(nearest)[start]), np.roll(ring, -start, axis=0)
        whole = np.concatenate([whole[: at + 1], ring, ring[:1], whole[at:]])
    return whole


def _traced(patch: Patch) -> list[np.ndarray]:
    """Along the pixels' edges. OpenCV goes through their centres, so the mask is doubled."""
    doubled = np.pad(patch.bitmap.repeat(2, axis=0).repeat(2, axis=1), 2).astype(np.uint8)
    rings = []
    for contour in cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        corners = (contour[:, 0] - 1) // 2 + patch[:2]
        rings.append(corners[(corners != np.roll(corners, 1, axis=0)).any(axis=1)].astype(float))
    return [ring for ring in rings if len(ring) > 2]
