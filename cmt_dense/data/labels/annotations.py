"""Mends one annotation, or says why it cannot be used."""

import math
from collections.abc import Sequence
from operator import mul
from typing import Any

from pycocotools import mask as rle

Record = dict[str, Any]

ZERO_SIZE = "Boxes of zero size, skipped"
OUTSIDE = "Boxes outside their image, skipped"
CLIPPED = "Boxes that cross their image's edge, clipped"
BAD_POLYGON = "Polygons of under three points, or of odd length, skipped"

# Rounding puts many of COCO's own boxes a little past the edge. Clipping those would move its AP.
_EDGE_TOLERANCE = 1
_FARTHEST = 1e7  # pycocotools takes memory for each pixel of an outline


def mend(annotation: Record, width: int, height: int) -> tuple[bool, list[str]]:
    """Edits it in place. Returns whether to keep it, and the kinds of problem that it had.

    Raises ValueError for a fault that leaves its meaning unknown.
    """
    kinds = []
    mask = annotation.get("segmentation")
    if isinstance(mask, dict):
        _check_run_lengths(mask, width, height)
    elif mask:
        polygons = _polygons(mask)
        mask = annotation["segmentation"] = [p for p in polygons if len(p) >= 6 and len(p) % 2 == 0]
        if len(mask) < len(polygons):
            kinds.append(BAD_POLYGON)
        if not mask and not annotation.get("bbox"):
            return False, kinds

    x, y, across, down = annotation["bbox"] = _box(annotation.get("bbox"), mask)
    if across <= 0 or down <= 0:
        return False, [ZERO_SIZE]
    right, bottom = x + across, y + down
    if x >= width or y >= height or right <= 0 or bottom <= 0:
        return False, [OUTSIDE]
    area = number(annotation.get("area") or 0, "area")
    if area <= 0:
        area = _mask_area(mask) or across * down
    if min(x, y, width - right, height - bottom) < -_EDGE_TOLERANCE:
        x, y = max(x, 0), max(y, 0)
        across, down = min(right, width) - x, min(bottom, height) - y
        annotation["bbox"], area = [x, y, across, down], min(area, across * down)
        kinds.append(CLIPPED)
    annotation["area"] = area
    annotation["iscrowd"] = int(number(annotation.get("iscrowd") or 0, "iscrowd") != 0)
    return True, kinds


def number(value: Any, field: str) -> float:
    """Some tools write their numbers as strings."""
    try:
        if math.isfinite(parsed := float(value)):
            return parsed
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"has the {field} {value!r:.60}, which is not a number")


def _numbers(values: Any, field: str) -> list[float]:
    try:
        # One call that tests type, finiteness and range: this runs a million times on COCO.
        if math.hypot(*values) < _FARTHEST:
            return values
    except (TypeError, OverflowError):
        pass
    if not isinstance(values, list):
        raise ValueError(f"has the {field} {values!r:.60}, which is not a list of numbers")
    values = [number(value, f"{field} value") for value in values]
    if math.hypot(*values) >= _FARTHEST:
        raise ValueError(f"has a {field} that reaches {max(values, key=abs):g}")
    return values


def _polygons(mask: Any) -> list[list[float]]:
    is_nested = isinstance(mask, list) and isinstance(mask[0], list)
    return [_numbers(polygon, "polygon") for polygon in (mask if is_nested else [mask])]


def _box(box: Any, mask: Any) -> list[float]:
    if not box and isinstance(mask, dict):
        return rle.toBbox(compressed(mask)).tolist()
    if not box and mask:
        xs, ys = ([value for polygon in mask for value in polygon[axis::2]] for axis in (0, 1))
        return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError(f"has the bbox {box!r:.60}, not the four numbers [x, y, width, height]")
    return _numbers(box, "bbox")


def _check_run_lengths(mask: Record, width: int, height: int) -> None:
    counts = mask.get("counts")
    if mask.get("size") != [height, width]:
        raise ValueError(
            f"has an RLE mask of size {mask.get('size')!r:.60}, not its image's {[height, width]}"
        )
    mask["size"] = [height, width]  # as integers
    if isinstance(counts, list):
        is_valid = all(isinstance(run, int) and run >= 0 for run in counts)
        is_valid = is_valid and sum(counts) == width * height
    else:
        # COCO's alphabet runs from "0" to "o", and each number ends on a letter before "P".
        is_valid = isinstance(counts, str) and "0" <= counts[-1:] < "P"
        is_valid = is_valid and min(str(counts)) >= "0" and max(str(counts)) <= "o"
    if not is_valid:
        raise ValueError("has an RLE mask whose counts are damaged")


def compressed(mask: Any, size: Sequence[int] = ()) -> Any:
    """From RLE of either kind, or from polygons in an image of this (width, height)."""
    if isinstance(mask, list):
        return rle.merge(rle.frPyObjects(mask, *size[::-1]))
    return rle.frPyObjects(mask, *mask["size"]) if isinstance(mask["counts"], list) else mask


def _mask_area(mask: Any) -> float:
    if isinstance(mask, dict):
        return float(rle.area(compressed(mask)))
    twice = 0.0
    for polygon in mask or ():
        xs, ys = polygon[::2], polygon[1::2]
        twice += abs(sum(map(mul, xs, ys[1:] + ys[:1])) - sum(map(mul, ys, xs[1:] + xs[:1])))
    return twice / 2
