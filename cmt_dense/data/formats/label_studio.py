"""Label Studio's own JSON: a list of tasks, whose shapes are in percent of the image."""

import re
from base64 import b64decode
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image

from cmt_dense.data.cache import once
from cmt_dense.data.files import is_image, locate
from cmt_dense.data.formats.base import Format, Found, Place, found_in, read_json
from cmt_dense.data.labels.collector import (
    Collector,
    box_around,
    ellipse,
    placed_bitmap,
    turned_box,
)
from cmt_dense.data.labels.objects import CocoFile, number
from cmt_dense.data.problems import Problem
from cmt_dense.data.tree import Tree
from cmt_dense.errors import UserError
from cmt_dense.files import head
from cmt_dense.media.header import Size
from cmt_dense.structures import Record

MODEL_VERSION = "cmt-dense"  # marks the predictions of `predict --format labelstudio`
_UPLOAD_MARK = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]+$)")  # put before an uploaded file's name
_MARKS = (rf'"(annotations|completions)"\s*:|"{MODEL_VERSION}"', r'"(result|data)"\s*:')
_SEVERAL = "Images that were labelled more than once, of which the latest labels are read"
_NO_LABEL = "Regions without a label, in which nothing is learned or scored"
_CURVE_STEPS = 12
_UNCHECKED = "Label Studio files that hold only a model's predictions, which are read as labels"


def _find(tree: Tree) -> Iterator[Found]:
    for file in tree.labels({".json"}):
        start = head(file)
        if start.startswith("[") and all(re.search(mark, start) for mark in _MARKS):
            yield found_in(tree, file, partial(_probed_names, tree, file))


def _tasks(path: Path) -> list[Record]:
    tasks = once(("document", path), lambda: read_json(path))
    if not all(isinstance(task, dict) and isinstance(task.get("data"), dict) for task in tasks):
        raise UserError(f"{path}: not Label Studio's JSON, in which each task has its `data`")
    return tasks


def _name(task: Record) -> str:
    """Returns a task's image, from /data/upload/3/a.jpg, /data/local-files/?d=a.jpg or a URL."""
    values = (value for value in task["data"].values() if isinstance(value, str))
    names = [unquote(value.rpartition("?d=")[2].partition("?")[0]) for value in values]
    return next(filter(lambda name: is_image(Path(name)), names), names[0] if names else "")


def _probed_names(tree: Tree, path: Path) -> list[str]:
    names = list(map(_name, _tasks(path)))
    return [n if Path(n).stem.casefold() in tree.images else _UPLOAD_MARK.sub("", n) for n in names]


def _read(place: Place) -> CocoFile:
    path = place.path
    collector = Collector(place.path, place.images)
    is_begun = any(task.get("annotations") or task.get("completions") for task in _tasks(path))
    for task in _tasks(path):
        name = _name(task)
        name = name if locate([name], place.images)[0] else _UPLOAD_MARK.sub("", name)
        with collector.reading(f"{path}: the task of {name}"):
            done = task.get("annotations") or task.get("completions") or []
            if not is_begun and (done := _our_predictions(task)) and not collector.problems:
                collector.problems.append(Problem(_UNCHECKED, str(path)))
            if not (done := [each for each in done if not each.get("was_cancelled")]):
                continue  # an unlabelled task is not known to be empty
            if len(done) > 1:
                collector.problems.append(Problem(_SEVERAL, f"{path}: {name}"))
            latest = max(
                done[::-1], key=lambda a: (bool(a.get("ground_truth")), a.get("updated_at") or "")
            )
            _add_task(collector, name, latest["result"])
    return collector.finish(sort_classes=True)


def _our_predictions(task: Record) -> list[Record]:
    listed = (each for each in task.get("predictions") or () if isinstance(each, dict))
    return [each for each in listed if each.get("model_version") == MODEL_VERSION]


def _add_task(collector: Collector, name: str, results: Sequence[Record]) -> None:
    first = next((each for each in results if "original_width" in each), {})
    size = first.get("original_width"), first.get("original_height")
    if not collector.add_named_image(name, size):
        return
    regions: dict[Any, Record] = defaultdict(dict)  # a shape and its label may be two results
    for position, result in enumerate(results):
        if "value" in result:
            region = regions[result.get("id", position)]
            region.update(result["value"], type=region.get("type", "") + result["type"])
    for position, region in enumerate(regions.values(), 1):
        with collector.reading_object(f"{collector.path}: region {position} of {name}"):
            _add_region(collector, region, collector.size)


def _add_region(collector: Collector, region: Record, size: Size) -> None:
    def pixels(x: str, y: str) -> tuple[float, float]:
        return number(region[x], x) * size[0] / 100, number(region[y], y) * size[1] / 100

    kind = region["type"]
    angle = number(region.get("rotation") or 0, "rotation")
    box = None
    mask: Any = None
    if "rectangle" in kind:
        (x, y) = pixels("x", "y")
        (width, height) = pixels("width", "height")
        box = box_around(turned_box(x, y, x + width, y + height, angle, about=(x, y)))
    elif "polygon" in kind and region.get("points"):
        mask = [(np.array(region["points"], float) * size / 100).ravel().tolist()]
    elif "vector" in kind and region.get("closed") and (points := _vector(region)):
        mask = [(np.array(points) * size / 100).ravel().tolist()]
    elif "ellipse" in kind:
        mask = [ellipse(*pixels("x", "y"), *pixels("radiusX", "radiusY"), angle)]
    elif region.get("rle"):
        mask = placed_bitmap(_brush(region["rle"], size), 0, 0, size)
    elif region.get("imageDataURL"):
        mask = placed_bitmap(_bitmask(region["imageDataURL"], size), 0, 0, size)
    else:
        return collector.pass_over(kind)
    names = [name for key, listed in region.items() if key.endswith("labels") for name in listed]
    if not names:
        collector.ignore(box, mask)
        return collector.pass_over(kind, _NO_LABEL)
    if len(names) > 1:
        raise ValueError(f"has {len(names)} labels, where an object has one")
    extras = {key: region.get(key) for key in ("choices", "text", "rating", "number", "taxonomy")}
    collector.add(names[0], box=box, mask=mask, extras=extras | {"rotation": box and angle})


def _vector(region: Record) -> list[list[float]]:
    """Returns the outline of a closed vector, with its Bézier curves cut into short lines."""

    def at(point: Record) -> np.ndarray:
        return np.array([number(point["x"], "x"), number(point["y"], "y")])

    def handle(vertex: Record, name: str) -> np.ndarray:
        return at((vertex.get("isBezier") and vertex.get(name)) or vertex)

    vertices = region.get("vertices") or region.get("points") or []
    # A vertex that was inserted later is listed last, and names the one before it.
    following = {vertex.get("prevPointId"): vertex for vertex in vertices}
    chain = [following.get(None) or vertices[0]] if vertices else []
    while len(chain) < len(vertices) and (after := following.pop(chain[-1].get("id"), None)):
        chain.append(after)
    if len(set(map(id, chain))) < len(vertices):
        chain = vertices
    points = []
    for start, end in zip(chain, chain[1:] + chain[:1], strict=True):
        is_curved = start.get("isBezier") or end.get("isBezier")
        t = np.linspace(0, 1, _CURVE_STEPS if is_curved else 1, endpoint=False)[:, None]
        a, b, c, d = (
            at(start),
            handle(start, "controlPoint2"),
            handle(end, "controlPoint1"),
            at(end),
        )
        points += ((1 - t) ** 3 * a + 3 * t * (1 - t) * ((1 - t) * b + t * c) + t**3 * d).tolist()
    return points


def _bitmask(url: str, size: Size) -> np.ndarray:
    """Decodes a bitmask: a PNG in a data URL, which is opaque wherever it was painted."""
    with Image.open(BytesIO(b64decode(url.partition(",")[2]))) as file:
        painted = file.convert("RGBA").getchannel("A") if file.has_transparency_data else file
        return np.array(painted.convert("L").resize(size, Image.Resampling.NEAREST)) > 127


def _brush(packed: Sequence[int], size: Size) -> np.ndarray:
    """Decodes a brush mask: the alpha of an RGBA image, packed with thi.ng's rle-pack."""
    bits = "".join(f"{byte:08b}" for byte in bytes(packed))
    position = 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)

    total = take(32)
    word = take(5) + 1
    length_bits = [take(4) + 1 for _ in range(4)]
    if total != 4 * size[0] * size[1]:
        raise ValueError(
            f"has a brush mask of {total // 4} pixels, in an image of {size[0]} by {size[1]}"
        )
    values = bytearray()
    while len(values) < total:
        repeats = take(1)
        length = take(length_bits[take(2)]) + 1
        values += (
            bytes([take(word)]) * length if repeats else bytes(take(word) for _ in range(length))
        )
    return np.frombuffer(values, np.uint8)[3:total:4].reshape(size[::-1]) > 127


FORMAT = Format("Label Studio JSON", "labelstudio", _find, _read)
