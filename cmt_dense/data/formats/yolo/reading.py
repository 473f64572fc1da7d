"""Reads one split's label files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cmt_dense.data.files import IMAGE_SUFFIXES, files_under, read_lines
from cmt_dense.data.formats.base import Place
from cmt_dense.data.formats.yolo.finding import label_file
from cmt_dense.data.formats.yolo.settings import SETTINGS_SUFFIXES, Settings, read_names, resolve
from cmt_dense.data.labels.annotations import number
from cmt_dense.data.labels.collector import Collector
from cmt_dense.data.labels.objects import CocoFile
from cmt_dense.data.media.header import Size
from cmt_dense.data.names import WHOLE, split_of_path
from cmt_dense.data.problems import MISSING, Problem
from cmt_dense.errors import UserError

_MOST_CLASSES = 10_000
_SLACK = 0.02  # of the image, by which a keypoint may lie outside its box
_NO_FILE = "Images without a label file, taken to show nothing"
_SCORED = "Boxes that end in a score, as a model's predictions do, all read as labels"


class _Line(NamedTuple):
    origin: str
    label: float
    values: list[float]


def read(place: Place, long_lines: str | None = None) -> CocoFile:
    """`long_lines` says what a line of more than a box is: "pose" or "segment"."""
    path, part = place.path, str(place.part)
    settings = Settings.read(path) if path.suffix.lower() in SETTINGS_SUFFIXES else None
    names = settings.names() if settings else None if path.is_dir() else read_names(path)
    collector = Collector(path, path if path.is_dir() else path.parent)
    if settings:
        collector.sources += filter(None, [settings.names_file()])
        stated = "pose" if "kpt_shape" in settings.values else settings.values.get("task")
        long_lines = long_lines or stated
    labelled = {}
    for image in _images(collector, settings, part):
        with collector.reading(image):
            labelled[image] = _lines(collector, image)
    lines = [line for listed in labelled.values() for line in listed]
    if long_lines is None:
        _require_unambiguous(lines)
    most = max((int(line.label) for line in lines if line.label < _MOST_CLASSES), default=-1)
    collector.declare({n: str(n) for n in range(most + 1)} if names is None else names)
    for image, listed in labelled.items():
        with collector.reading(image):
            collector.add_image(image)
            for line in listed:
                with collector.reading_object(line.origin):
                    _add(collector, line, long_lines == "pose")
    bare = [image for image, listed in labelled.items() if not (listed or label_file(image))]
    if 2 * len(bare) > len(labelled):  # a few are usual, as backgrounds
        collector.problems += [Problem(_NO_FILE, str(x), image=collector.name_of(x)) for x in bare]
    if scored := [line for line in lines if len(line.values) == 5]:
        collector.problems.append(
            Problem(_SCORED, f"{scored[0].origin}, and {len(scored) - 1} more")
        )
    return collector.finish()


def _images(collector: Collector, settings: Settings | None, part: str) -> list[Path]:
    images: list[Path] = []
    if settings and part in settings.split_keys().values():
        paths = [settings.require(part, entry) for entry in settings.entries(part)]
    elif (place := Path(os.path.normpath(collector.folder / part))).is_dir():
        below = files_under(place, IMAGE_SUFFIXES)
        return [i for i in below if split_of_path(i.parent.relative_to(place).parts) == WHOLE]
    else:
        paths = [place]
    for path in paths:
        if path.is_dir():
            images += files_under(path, IMAGE_SUFFIXES)
            continue
        collector.sources.append(path)
        for line in filter(None, read_lines(path)):
            if image := resolve(path.parent, line) or (settings and settings.resolve(line)):
                images.append(image)
            else:
                collector.fail(f"{path}: lists {line}, which does not exist", MISSING)
    return list(dict.fromkeys(images))


def _lines(collector: Collector, image: Path) -> list[_Line]:
    if (file := label_file(image)) is None:
        return []
    collector.sources.append(file)
    lines = []
    for row, text in enumerate(read_lines(file), 1):
        if text and not text.startswith("#"):
            with collector.reading_object(origin := f"{file}: line {row}"):
                label, *values = (number(word, "value") for word in text.split())
                lines.append(_Line(origin, label, values))
    return lines


def _add(collector: Collector, line: _Line, has_keypoints: bool) -> None:
    _, label, values = line
    if label not in collector.classes:
        raise ValueError(
            f"has class {label:g}, which is not among the {len(collector.classes)} names"
        )
    has_score = len(values) % 2 == 1 and len(values) > 4 and 0 <= values[-1] <= 1
    values = values[:4] if has_keypoints else values[: -1 if has_score else None]
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"has {len(values)} numbers after its class; a box has 4, and a polygon 6, 8 or more"
        )
    if max(values) > 2:
        raise ValueError(f"holds {max(values):g}, but YOLO's values are fractions of the image")
    size: Size = collector.size
    points = [value * size[position % 2] for position, value in enumerate(values)]
    if len(points) > 4:
        return collector.add(int(label), mask=[points])
    x, y, width, height = points
    collector.add(int(label), box=[x - width / 2, y - height / 2, width, height])


def _require_unambiguous(lines: Sequence[_Line]) -> None:
    lengths = {len(line.values) for line in lines}
    if len(lengths) != 1 or (extra := max(lengths) - 4) < 2:
        return
    for step in (step for step in (2, 3) if extra % step == 0):
        if all(_holds_keypoints(line.values, step) for line in lines):
            raise UserError(
                f"{lines[0].origin}, like every other, could be a box with {extra // step} "
                "keypoint(s), or a polygon. Pass --format yolo-pose to read the boxes, or "
                "--format yolo-polygons"
            )


def _holds_keypoints(values: Sequence[float], step: int) -> bool:
    x, y, width, height = values[:4]
    if max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.5 + _SLACK:
        return False
    points = (values[n : n + 2] for n in range(4, len(values), step))
    return all(
        u == v == 0 or max(abs(u - x) - width / 2, abs(v - y) - height / 2) < _SLACK
        for u, v in points
    )
