"""Collects the images, objects and problems that a format's reader finds.

Also converts the shapes of labelling tools to boxes, polygons and RLE masks. Points are flat lists
of x and y. Angles are in degrees, clockwise on the screen.
"""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from cmt_dense.data.files import locate
from cmt_dense.data.labels.objects import UNLABELLED, UNUSABLE, CocoFile, from_document
from cmt_dense.data.names import class_name, folded, is_respelling
from cmt_dense.data.problems import MISSING, UNREADABLE, Problem
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.media.images import read_header
from cmt_dense.structures import Patch, Record, compressed

_ELLIPSE_CORNERS = 64

_NO_AREA = "Labels that mark no area, such as points, lines and tags, skipped"
_RESPELLED = "Classes that are spelled in two ways, read as one"
_MALFORMED = (LookupError, TypeError, AttributeError, OSError)


def is_set(text: str | None) -> bool:
    """Whether a tool's flag or attribute says more than its default."""
    return (text or "").strip().lower() not in ("", "0", "0.0", "false", "no", "unspecified")


def box_around(points: Sequence[float]) -> list[float]:
    """Returns the bounding box of the points, as [x, y, width, height]."""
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
    """Returns the corners of a box rotated about a point, by default its centre."""
    corners = [left, top, right, top, right, bottom, left, bottom]
    return _turned(corners, angle, about or ((left + right) / 2, (top + bottom) / 2))


def ellipse(x: float, y: float, across: float, down: float, angle: float = 0) -> list[float]:
    """Returns a polygon for the ellipse with centre (x, y) and radii `across` and `down`."""
    steps = np.linspace(0, 2 * np.pi, _ELLIPSE_CORNERS, endpoint=False)
    points = np.stack([x + across * np.cos(steps), y + down * np.sin(steps)], axis=1)
    return _turned(points.ravel().tolist(), angle, (x, y))


def placed_bitmap(bitmap: np.ndarray, left: int, top: int, size: Size) -> dict[str, Any]:
    """Returns the COCO RLE mask of an image of `size`, with `bitmap` placed at (left, top)."""
    inside = bitmap[max(0, -top) : max(0, size[1] - top), max(0, -left) : max(0, size[0] - left)]
    if not inside.size:
        return Patch.of(np.zeros((1, 1), bool)).to_coco(size)
    return Patch.of(inside, max(0, left), max(0, top)).to_coco(size)


def _turned(points: list[float], angle: float, about: tuple[float, float]) -> list[float]:
    if not angle:
        return points
    cos = math.cos(math.radians(angle))
    sin = math.sin(math.radians(angle))
    offsets = np.reshape(points, (-1, 2)) - about
    return (offsets @ [[cos, sin], [-sin, cos]] + about).round(6).ravel().tolist()


class Collector:
    """Builds a `CocoFile` from the images and objects that a reader adds one by one.

    `path` names the labels in messages. The images' names are relative to `folder`.
    """

    def __init__(self, path: Path, folder: Path, classes: Sequence[str] = ()) -> None:
        self.path = path
        self.folder = folder
        self.problems: list[Problem] = []
        self.sources = [path]
        self.classes: dict[int, str] = {}
        self.size: Size = (0, 0)  # of the latest image
        self._images: list[Record] = []
        self._objects: list[Record] = []
        self._ignored: list[Record] = []
        self._groups: dict[Hashable, Record] = {}
        self._origin = ""
        self._declared = list(dict.fromkeys(filter(None, map(class_name, classes))))

    def declare(self, classes: Mapping[int, str]) -> None:
        """Sets the class of each id, for a format that numbers its classes."""
        self.classes = dict(classes)

    @contextmanager
    def reading(self, place: object) -> Iterator[None]:
        """Records an error inside the block as a fatal problem, so that reading can go on."""
        try:
            yield
        except UserError as error:
            self.fail(str(error))
        except (ValueError, *_MALFORMED) as error:
            self.fail(f"{place}: is malformed ({error!r})")

    @contextmanager
    def reading_object(self, origin: str) -> Iterator[None]:
        self._origin = origin
        try:
            yield
        except KeyError as error:
            self.fail(f"{origin} has no {error}", UNUSABLE)
        except (ValueError, *_MALFORMED) as error:
            cause = (
                str(error) if str(error).startswith(("has", "holds")) else f"is malformed ({error})"
            )
            self.fail(f"{origin} {cause}", UNUSABLE)

    def fail(self, message: str, kind: str = UNREADABLE) -> None:
        self.problems.append(Problem(kind, message, fatal=True))

    def name_of(self, image: Path) -> str:
        return Path(os.path.relpath(image, self.folder)).as_posix()

    def add_image(self, image: Path, size: tuple[Any, Any] = (None, None)) -> None:
        """Adds an image. If `size` is missing or 0, as labelImg may write it, reads the file's."""
        self.size = (0, 0)
        with suppress(TypeError, ValueError, OverflowError):
            self.size = (round(float(size[0])), round(float(size[1])))
        if min(self.size) <= 0:
            self.size = read_header(image).displayed
        record = {"id": len(self._images) + 1, "file_name": self.name_of(image)}
        self._images.append({**record, "width": self.size[0], "height": self.size[1]})
        self._groups.clear()

    def mark_unlabelled(self) -> None:
        self._images[-1][UNLABELLED] = True

    def add_named_image(
        self, name: str, size: tuple[Any, Any] = (None, None), where: str = ""
    ) -> bool:
        if (image := locate([name], self.folder)[0]) is None:
            self.fail(
                f"{where or f'{self.path}:'} lists {name}, which is not in {self.folder}", MISSING
            )
        else:
            self.add_image(image, size)
        return image is not None

    def add(
        self,
        label: str | int | None,
        box: list[float] | None = None,
        mask: Any = None,
        is_crowd: bool = False,
        group: Hashable = None,
        layer: int = 0,
        extras: Mapping[str, object] | None = None,
    ) -> None:
        """Adds an object to the latest image.

        Args:
            group: Masks of one group and class form one object.
            layer: In a semantic mask, a higher layer covers a lower one.
            extras: What else the label says, by name, for `convert` to report as lost.
        """
        if label is None or (not self.classes and not (label := class_name(label))):
            raise ValueError("has no class")
        if whole := self._groups.get((label, group)) if mask else None:
            parts = whole["segmentation"], mask
            if all(isinstance(part, list) for part in parts):
                whole["segmentation"] = parts[0] + mask
            else:
                runs = rle.merge([compressed(part, self.size) for part in parts])
                whole["segmentation"] = {**runs, "counts": runs["counts"].decode()}
            return
        self._objects.append(self._record(box, mask, is_crowd) | {"category_id": label})
        if layer:
            self._objects[-1]["layer"] = layer
        if said := {name: value for name, value in (extras or {}).items() if value}:
            self._objects[-1]["attributes"] = said
        if mask and group is not None:
            self._groups[label, group] = self._objects[-1]

    def ignore(self, box: list[float] | None, mask: Any = None) -> None:
        """Adds a region in which no class is learned and no detection counts as false."""
        self._ignored.append(self._record(box, mask, is_crowd=True) | {"is_region": True})

    def pass_over(self, what: str, kind: str = _NO_AREA) -> None:
        name = self._images[-1]["file_name"]
        self.problems.append(Problem(kind, f"{self._origin}: {what}", image=name))

    def finish(self, sort_classes: bool = False) -> CocoFile:
        if not self.classes:
            self._join_spellings()
            used = dict.fromkeys(each["category_id"] for each in self._objects)
            names = dict.fromkeys([*self._declared, *(sorted(used) if sort_classes else used)])
            self.classes = dict(enumerate(names, 1))
            ids = {name: key for key, name in self.classes.items()}
            for each in self._objects:
                each["category_id"] = ids[each["category_id"]]
        ignored = [each | {"category_id": key} for each in self._ignored for key in self.classes]
        if self._images and self.classes:
            categories = [{"id": key, "name": name} for key, name in self.classes.items()]
            document = {"images": self._images, "categories": categories}
            objects = from_document(
                self.path, document | {"annotations": self._objects + ignored}, self.problems
            )
        elif self._images or self.problems:
            objects = CocoFile(self.path, self._images, [], {}, self.problems)
        else:
            raise UserError(f"{self.path}: lists no labelled images")
        return replace(objects, sources=tuple(self.sources))

    def _join_spellings(self) -> None:
        """Gives cat and Cat the commoner spelling, unless the file declares both as classes."""
        uses = Counter(each["category_id"] for each in self._objects)
        kept: dict[str, list[str]] = defaultdict(list)
        respelled = {}
        for name in dict.fromkeys([*self._declared, *(name for name, _ in uses.most_common())]):
            usual = next((each for each in kept[folded(name)] if is_respelling(name, each)), None)
            if usual is None or name in self._declared:
                kept[folded(name)].append(name)
            else:
                respelled[name] = usual
                self.problems.append(Problem(_RESPELLED, f"{self.path}: {name} is read as {usual}"))
        for each in self._objects if respelled else ():
            each["category_id"] = respelled.get(each["category_id"], each["category_id"])

    def _record(self, box: list[float] | None, mask: Any, is_crowd: bool) -> Record:
        shape = ({"bbox": box} if box else {}) | ({"segmentation": mask} if mask else {})
        return {**shape, "iscrowd": is_crowd, "image_id": len(self._images), "origin": self._origin}
