"""labelme's format: a JSON file of shapes for each image."""

import math
import os
import re
from base64 import b64decode
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cmt_dense.data.files import MAX_TEXT_BYTES, existing
from cmt_dense.data.formats.base import Format, PerImage, Place, image_of, read_json
from cmt_dense.data.labels.collector import (
    Collector,
    box_around,
    ellipse,
    placed_bitmap,
    turned_box,
)
from cmt_dense.data.labels.objects import CocoFile, number
from cmt_dense.data.names import folded
from cmt_dense.data.tree import Tree
from cmt_dense.errors import UserError
from cmt_dense.files import head


def is_labelme(tree: Tree, file: Path) -> bool:
    start = head(file)
    if re.search(r'"(shapes|imageData|imagePath)"\s*:', start):
        return start.startswith("{")
    return not start and folded(file.stem) in tree.images  # emptied by a crash


def _add(collector: Collector, file: Path, tree: Tree) -> None:
    document = read_json(file, MAX_TEXT_BYTES)
    size = document.get("imageWidth"), document.get("imageHeight")
    collector.add_image(_image(file, tree, document), size)
    for position, shape in enumerate(document["shapes"], 1):
        with collector.reading_object(f"{file}: shape {position}"):
            if shape["label"] != "_background_":
                _add_shape(collector, shape)


def _image(file: Path, tree: Tree, document: dict[str, Any]) -> Path:
    written = str(document.get("imagePath") or "").replace("\\", "/")
    named = existing(Path(os.path.normpath(file.parent / written)))
    if named and named.is_file() and folded(named.stem) == folded(file.stem):
        return named
    try:
        return image_of(file, tree, written)
    except UserError:
        if document.get("imageData"):
            return file
        if named and named.is_file():
            return named
        raise


def _add_shape(collector: Collector, shape: dict[str, Any]) -> None:
    name = shape["label"]
    kind = shape.get("shape_type") or "polygon"
    points = [number(value, "point") for point in shape["points"] or () for value in point]
    box = None
    mask: Any = None
    if len(points) < 4:
        return collector.pass_over(f"{kind} of {len(points) // 2} point(s)")
    if kind == "rectangle":
        box = box_around(points)
    elif kind in ("polygon", "rotation", "oriented_rectangle"):
        mask = [points]
    elif kind == "circle":
        radius = math.dist(points[:2], points[2:])
        mask = [ellipse(points[0], points[1], radius, radius)]
    elif kind == "mask":
        with Image.open(BytesIO(b64decode(shape["mask"]))) as file:
            bitmap = np.array(file.convert("L")) > 0
        mask = placed_bitmap(bitmap, int(points[0]), int(points[1]), collector.size)
    else:
        return collector.pass_over(kind)
    if name == "__ignore__":
        return collector.ignore(box, mask)
    extras = {"description": shape.get("description"), **(shape.get("flags") or {})}
    collector.add(name, box=box, mask=mask, group=shape.get("group_id"), extras=extras)


def _read(place: Place) -> CocoFile:
    objects = _FILES.read(place)
    if not objects.has_masks():
        return objects
    # labelme fills a rectangle like any other shape.
    for annotation in objects.annotations:
        if not annotation.get("segmentation"):
            x, y, width, height = annotation["bbox"]
            annotation["segmentation"] = [turned_box(x, y, x + width, y + height)]
    return objects


_FILES = PerImage(".json", is_labelme, _add)
FORMAT = Format("labelme", "labelme", _FILES.find, _read)
