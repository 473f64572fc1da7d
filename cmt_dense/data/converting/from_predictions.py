"""Makes scenes of what a model found."""

import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from cmt_dense.data.converting.from_masks import regions
from cmt_dense.data.converting.from_objects import drawn_mask
from cmt_dense.data.converting.outlines import polygons
from cmt_dense.data.converting.scene import Lost, Scene
from cmt_dense.data.labels.annotations import Record
from cmt_dense.data.media.header import Size
from cmt_dense.data.patch import Patch
from cmt_dense.data.predictions import Detections, Prediction, Segmentation

_LEAST_SIDE = 1
_SPECKS = "These were too thin to outline, and are left out"


def scene_of(file: Path, found: Prediction, classes: Sequence[str], lost: Lost) -> Scene:
    if isinstance(found, Detections):
        objects = _objects(found.confident(), lost)
        mask = partial(drawn_mask, classes, objects, found.size, lost)
        return Scene(file, found.size, objects.copy, mask)
    assert isinstance(found, Segmentation)
    names, (height, width) = found.classes, found.labels.shape
    packed = zlib.compress(found.labels.astype(np.uint8).tobytes(), 1)  # every image's is held

    def numbers() -> np.ndarray:
        return np.frombuffer(zlib.decompress(packed), np.uint8).reshape(height, width)

    def outlined() -> list[Record]:
        return _outlined(regions(numbers(), names, classes, lost), (width, height), lost)

    return Scene(file, (width, height), outlined, lambda: (names, numbers()))


def _objects(found: Detections, lost: Lost) -> list[Record]:
    objects = []
    for row in found.rows(range(len(found.classes))):
        x, y, width, height = row["bbox"]
        corners = np.clip([[x, y], [x + width, y + height]], 0, found.size).round(2)
        if (sides := (corners[1] - corners[0]).round(2)).min() >= _LEAST_SIDE:
            box = [*corners[0].tolist(), *sides.tolist()]
            objects.append(row | {"bbox": box, "area": float(sides.prod()), "iscrowd": 0})
    return objects if found.patches is None else _outlined(objects, found.size, lost)


def _outlined(objects: Sequence[Record], size: Size, lost: Lost) -> list[Record]:
    """With polygons in place of run lengths, which no labelling tool lets a person edit."""
    kept = []
    for each in objects:
        patch = Patch.from_coco(each["segmentation"], size)
        if found := polygons(patch):
            kept.append(each | {"segmentation": found, "area": int(patch.bitmap.sum())})
    lost[_SPECKS] += len(objects) - len(kept)
    return kept
