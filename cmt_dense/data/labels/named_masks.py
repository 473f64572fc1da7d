"""Masks that know their classes by name, so that batches of any numbering can be joined."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cmt_dense.data.labels.class_table import ClassTable
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.media.images import read_header
from cmt_dense.media.masks import IGNORED, WHITE, Contents, read_contents, read_mask
from cmt_dense.structures import Patch


@dataclass(frozen=True, eq=False)
class NamedMask(ABC):
    path: Path
    classes: tuple[str, ...]

    def __str__(self) -> str:
        return str(self.path)

    @abstractmethod
    def numbers(self) -> np.ndarray:
        """Returns the mask as indices into `classes`, with 255 for ignored pixels."""

    def contents(self) -> Contents:
        numbers = self.numbers()
        counts = np.bincount(numbers.ravel())
        names = dict(enumerate(self.classes))
        named = {names.get(int(n)): int(counts[n]) for n in np.flatnonzero(counts)}
        return Contents((numbers.shape[1], numbers.shape[0]), None, None, {}, named=named)


class Shape(NamedTuple):
    number: int  # the index of its class
    box: Sequence[float]
    mask: Any  # COCO's polygons or RLE; None if there is only a box


@dataclass(frozen=True, eq=False)
class DrawnMask(NamedMask):
    """A mask rasterized from objects. The background is class 0, and a bare box is ignored."""

    size: Size
    shapes: Sequence[Shape]  # a later one covers an earlier one

    def numbers(self) -> np.ndarray:
        numbers = np.zeros(self.size[::-1], np.uint8)
        for number, (x, y, width, height), mask in self.shapes:
            if mask:
                patch = Patch.from_coco(mask, self.size)
                left, top, right, bottom = patch.box
                numbers[top:bottom, left:right][patch.bitmap] = number
            else:
                rows = slice(max(0, round(y)), round(y + height))
                numbers[rows, max(0, round(x)) : round(x + width)] = IGNORED
        return numbers


@dataclass(frozen=True, eq=False)
class TabledMask(NamedMask):
    """A mask file that is read with the class table of its own batch."""

    table: ClassTable

    def numbers(self) -> np.ndarray:
        contents = read_contents(self.path)
        colours = self.table.colours or []
        is_listed = contents.colours is not None and contents.colours.keys() <= {*colours, WHITE}
        as_colours = bool(colours) and (is_listed or contents.indices is None)
        known = {WHITE if as_colours else IGNORED: IGNORED}
        known |= {v: n for n, v in enumerate(colours if as_colours else range(len(self.classes)))}
        values = read_mask(self.path, as_colours)
        numbers = np.empty(values.shape, np.uint8)
        for value in (contents.colours if as_colours else contents.indices) or ():
            if value not in known:
                shown = f"#{value:06x}" if as_colours else value
                raise UserError(f"{self.path}: holds {shown}, which is not in {self.table.path}")
            numbers[values == value] = known[value]
        return numbers


def size_of(mask: Path | NamedMask) -> Size:
    if isinstance(mask, DrawnMask):
        return mask.size
    return read_header(mask if isinstance(mask, Path) else mask.path).stored
