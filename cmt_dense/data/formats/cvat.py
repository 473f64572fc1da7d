"""CVAT's XML 1.1, for images or for video: one file for a task or a whole project."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from cmt_dense.data.cache import once
from cmt_dense.data.files import IMAGE_SUFFIXES, files_under, locate
from cmt_dense.data.formats.base import Format, Found, Place, found_in, read_xml
from cmt_dense.data.labels.collector import (
    Collector,
    box_around,
    ellipse,
    is_set,
    placed_bitmap,
    turned_box,
)
from cmt_dense.data.labels.objects import CocoFile, number
from cmt_dense.data.tree import Tree
from cmt_dense.errors import UserError
from cmt_dense.files import head
from cmt_dense.media.header import MAX_PIXELS

_WITHOUT_AREA = ("points", "polyline", "skeleton", "cuboid", "tag")


class _Frame(NamedTuple):
    name: str
    size: tuple[str | None, str | None]
    shapes: list[Element]


def _find(tree: Tree) -> Iterator[Found]:
    for file in tree.labels({".xml"}):
        if re.search(r"<annotations[\s>/]", head(file)):
            try:
                subsets = _subsets(file)
            except UserError:  # reading the file later raises the error
                subsets = {}
            for subset, frames in (subsets or {None: []}).items():
                yield found_in(tree, file, [frame.name for frame in frames].copy, subset)


def _root(path: Path) -> Element:
    return once(("document", path), lambda: read_xml(path))


def _subsets(path: Path) -> dict[str | None, list[_Frame]]:
    root = _root(path)
    subsets = defaultdict(list)
    for image in root.findall("image"):
        size = image.get("width"), image.get("height")
        subsets[image.get("subset")].append(_Frame(image.get("name", ""), size, list(image)))
    tracked: dict[tuple[str | None, str], list[Element]] = defaultdict(list)
    for track in root.findall("track"):
        for shape in (shape for shape in track if shape.get("outside") != "1"):
            shape.attrib |= {k: v for k, v in track.items() if k in ("label", "group_id")}
            shape.set("track", "1")
            tracked[track.get("subset"), shape.get("frame", "").zfill(6)].append(shape)
    sizes = {(x.findtext("width"), x.findtext("height")) for x in root.iter("original_size")}
    size = sizes.pop() if len(sizes) == 1 else (None, None)  # a project's videos may differ
    for subset, frame in sorted(tracked, key=str):
        subsets[subset].append(_Frame(f"frame_{frame}", size, tracked[subset, frame]))
    return dict(subsets)


def _read(place: Place) -> CocoFile:
    path = place.path
    labels = _root(path).findall("meta/*/labels/label")
    names = [x.findtext("name", "") for x in labels if x.findtext("type") not in _WITHOUT_AREA]
    collector = Collector(path, place.images, names)
    frames = _subsets(path).get(place.part, [])
    if frames and _root(path).find("image") is None:
        frames = sorted(frames + _untracked(place, frames), key=lambda frame: frame.name)
    for frame in frames:
        with collector.reading(path):
            if not collector.add_named_image(frame.name, frame.size):
                continue
            for position, shape in enumerate(frame.shapes, 1):
                with collector.reading_object(f"{path}: shape {position} of {frame.name}"):
                    _add_shape(collector, shape)
    return collector.finish()


def _untracked(place: Place, tracked: list[_Frame]) -> list[_Frame]:
    """Returns the exported frames of a video that no track passes through. They show nothing."""
    if (first := locate([tracked[0].name], place.images)[0]) is None:
        return []
    root = _root(place.path)
    start, stop = (root.findtext(f"meta/*/{end}_frame", "") for end in ("start", "stop"))
    is_bounded = start.isdecimal() and stop.isdecimal()  # a job covers only a part of its video
    known = {frame.name for frame in tracked}
    return [
        _Frame(name, tracked[0].size, [])
        for file in files_under(first.parent, IMAGE_SUFFIXES)
        if file.parent == first.parent and (name := file.stem.lower()) not in known
        if (match := re.fullmatch(r"frame_(\d+)", name))
        if not is_bounded or int(start) <= int(match[1]) <= int(stop)
    ]


def _add_shape(collector: Collector, shape: Element) -> None:
    def values(*names: str) -> list[float]:
        return [number(shape.get(name), name) for name in names]

    mask: Any = None
    box = None
    angle = number(shape.get("rotation", 0), "rotation")
    if shape.tag == "box":
        left, top, right, bottom = values("xtl", "ytl", "xbr", "ybr")
        box = box_around(turned_box(left, top, right, bottom, angle))
    elif shape.tag == "polygon" and shape.get("points"):
        mask = [[number(value, "point") for value in re.split("[,;]", shape.get("points", ""))]]
    elif shape.tag == "ellipse":
        x, y, across, down = values("cx", "cy", "rx", "ry")
        mask = [ellipse(x, y, across, down, angle)]
    elif shape.tag == "mask" and shape.get("rle"):
        x, y, width, height = map(int, values("left", "top", "width", "height"))
        runs = [int(number(run, "run")) for run in shape.get("rle", "").split(",")]
        if not sum(runs) == width * height <= MAX_PIXELS:
            raise ValueError(f"has runs of {sum(runs)} pixels, in a box of {width} by {height}")
        bitmap = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
        mask = placed_bitmap(bitmap, x, y, collector.size)
    else:
        return collector.pass_over(shape.tag)
    # CVAT's own COCO export joins the masks of a group too.
    group = shape.get("group_id") if mask and shape.get("group_id") != "0" else None
    is_crowd = shape.findtext("attribute[@name='is_crowd']", "").lower() == "true"
    extras = {each.get("name", ""): is_set(each.text) for each in shape.findall("attribute")}
    extras |= {key: is_set(shape.get(key)) for key in ("occluded", "track")}
    extras |= {"rotation": bool(box and angle), "is_crowd": False}
    layer = int(number(shape.get("z_order", 0), "z_order"))
    collector.add(shape.attrib["label"], box, mask, is_crowd, group, layer, extras)


FORMAT = Format("CVAT XML", "cvat", _find, _read)
