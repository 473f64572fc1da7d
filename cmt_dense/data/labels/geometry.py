"""The shapes of labelling tools, as boxes, polygons and run lengths.

Points are flat lists of x and y. Angles are in degrees, clockwise on the screen.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cmt_dense.data.media.header import Size
from cmt_dense.data.patch import Patch

_ELLIPSE_CORNERS = 64


def box_around(points: Sequence[float]) -> list[float]:
    """As [x, y, width, height]."""
    xs, ys = points[::2], points[1::2]
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def turned_box(
    left: float,
    top: float,
    right: float,
    bottom: float,
    angle: float = 0,
    about: tuple[float, float] | None = None,
) -> list[float]:
    """Its corners. By default, it turns about its centre."""
    corners = [left, top, right, top, right, bottom, left, bottom]
    return _turned(corners, angle, about or ((left + right) / 2, (top + bottom) / 2))


def ellipse(x: float, y: float, across: float, down: float, angle: float = 0) -> list[float]:
    """From its centre and its radii."""
    steps = np.linspace(0, 2 * np.pi, _ELLIPSE_CORNERS, endpoint=False)
    points = np.stack([x + across * np.cos(steps), y + down * np.sin(steps)], axis=1)
    return _turned(points.ravel().tolist(), angle, (x, y))


def placed_bitmap(bitmap: np.ndarray, left: int, top: int, size: Size) -> dict[str, Any]:
    """COCO's RLE of an image of this size, with `bitmap` laid on it."""
    inside = bitmap[max(0, -top) : max(0, size[1] - top), max(0, -left) : max(0, size[0] - left)]
    if not inside.size:
        return Patch.of(np.zeros((1, 1), bool)).to_coco(size)
    return Patch.of(inside, max(0, left), max(0, top)).to_coco(size)


def _turned(points: list[float], angle: float, about: tuple[float, float]) -> list[float]:
    if not angle:
        return points
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    offsets = np.reshape(points, (-1, 2)) - about
    return (offsets @ [[cos, sin], [-sin, cos]] + about).round(6).ravel().tolist()
