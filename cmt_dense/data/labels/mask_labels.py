"""Maps the values in masks to classes, for a user's masks and for ADE20K and Cityscapes."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, islice, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.labels.named_masks import NamedMask
from cmt_dense.data.names import match_class
from cmt_dense.data.problems import Problem, require_none_fatal
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.media.masks import IGNORED, read_mask
from cmt_dense.structures import Sample, Segmentation

_BLACK_AND_WHITE = {0, 255}
MOST_GUESSED_CLASSES = 100
_LEAST_GREY_STEP = 8


@dataclass(frozen=True)
class MaskCoding:
    classes: tuple[str, ...]
    values: tuple[int, ...]  # each class's value in the masks
    ignored: tuple[int, ...]
    as_colours: bool = False  # the values are 0xRRGGBB
    is_smoothed: bool = False  # there are two values; a level in between counts as the nearer one

    def to_metainfo(self) -> dict[str, Any]:
        """Returns the coding as a data set's `metainfo`, which every checkpoint records."""
        info = {"classes": self.classes, "mask_values": self.values, "mask_ignored": self.ignored}
        switches = {"mask_colours": self.as_colours, "mask_smoothed": self.is_smoothed}
        return info | {name: True for name, is_on in switches.items() if is_on}

    @classmethod
    def from_metainfo(cls, metainfo: Mapping[str, Any]) -> Self:
        classes = tuple(metainfo["classes"])
        values = tuple(metainfo.get("mask_values", range(len(classes))))
        ignored = tuple(metainfo.get("mask_ignored", [IGNORED]))
        switches = (metainfo.get(name, False) for name in ("mask_colours", "mask_smoothed"))
        return cls(classes, values, ignored, *switches)

    def number_of(self, name: str | None) -> int:
        """Returns the index of a class, or `IGNORED` if there is no such class."""
        known = match_class(name, self.classes) if name else None
        return IGNORED if known is None else self.classes.index(known)

    def value_of(self, name: str | None) -> int:
        number = self.number_of(name)
        return (*self.ignored, -1)[0] if number == IGNORED else self.values[number]

    def nearest(self, value: int) -> int:
        low, high = min(self.values), max(self.values)
        is_between = self.is_smoothed and low < value < high
        return (high if 2 * value > low + high else low) if is_between else value

    def describe(self) -> str:
        values = [self.listed([value]) for value in self.values]
        named = [f"{v} is {name!r}" for v, name in zip(values, self.classes, strict=True)]
        shown = ", ".join(named if len(named) <= 20 else [*named[:3], "…", named[-1]])
        if self.classes == tuple(values):
            shown = f"{self.listed(self.values)}, which --classes can name"
        zero = "Black" if self.as_colours else "Label 0"
        verb = "is" if 0 in self.values else "is not"
        ignored = self.listed(self.ignored) or "none"
        return f"{len(named)} classes: {shown}. {zero} {verb} a class. Ignored: {ignored}"

    def listed(self, values: Sequence[int]) -> str:
        if not self.as_colours:
            return _listed(values)
        more = ", …" if len(values) > 20 else ""
        return ", ".join(f"#{value:06x}" for value in values[:20]) + more

    def faults(self, masks: Iterable[tuple[object, Collection[int] | None]]) -> list[Problem]:
        """Returns the problems of the masks that do not fit this coding.

        `masks` pairs each file with its values, or with None if this coding cannot read it.
        """
        messages = []
        seen = {}
        known = {*self.values, *self.ignored, -1}
        remedy = (
            "Add it to the colour table" if self.as_colours else "Pass --classes or --ignore-index"
        )
        for path, values in masks:
            seen.update(dict.fromkeys(() if isinstance(path, NamedMask) else values or (), path))
            if values is None:
                held = "indices" if self.as_colours else "colours"
                wanted = "colours" if self.as_colours else "indices"
                messages.append(f"{path}: holds {held}, but the classes are known by {wanted}")
            elif strays := sorted({*values} - known):
                messages.append(
                    f"{path}: holds {self.listed(strays)}, outside the {len(self.classes)} classes "
                    f"({self.listed(self.values)}) and the ignored label "
                    f"({self.listed(self.ignored) or 'none'}). {remedy}"
                )
        if seen.keys() == _BLACK_AND_WHITE and IGNORED in self.ignored:
            messages.append(
                f"{seen[IGNORED]}: the masks hold only 0 and 255, so ignoring 255 would leave one "
                "class. Pass two --classes, and no --ignore-index"
            )
        return [Problem("Masks that do not fit the classes", text, fatal=True) for text in messages]

    def read(self, path: Path | NamedMask) -> np.ndarray:
        """Reads a mask as class indices, with 255 for ignored pixels."""
        if isinstance(path, NamedMask):
            table = np.full(IGNORED + 1, IGNORED, np.uint8)
            table[: len(path.classes)] = list(map(self.number_of, path.classes))
            return table[path.numbers()]
        values = read_mask(path, self.as_colours)
        numbers = _lookup(self)[values]
        if numbers.min() < 0:
            require_none_fatal(self.faults([(path, np.unique(values).tolist())]))
        return numbers.astype(np.uint8)

    def sample(self, pair: Pair, size: Size) -> Sample:
        return Sample(
            pair.image, size, mask=lambda: Segmentation(self.classes, self.read(pair.mask))
        )


@lru_cache(maxsize=2)
def _lookup(labels: MaskCoding) -> np.ndarray:
    table = np.full(2**24 if labels.as_colours else 2**16, -1, np.int16)
    table[list(labels.ignored)] = IGNORED
    table[list(labels.values)] = range(len(labels.values))
    if labels.is_smoothed:
        for value in range(min(labels.values), max(labels.values)):
            table[value] = table[labels.nearest(value)]
    return table


def published_labels(pair: Pair) -> MaskCoding | None:
    """Returns the coding of ADE20K or Cityscapes if the mask is named like theirs, or None."""
    if isinstance(pair.mask, NamedMask):
        return None
    if re.fullmatch(r"ADE_(train|val)_\d{8}", pair.mask.stem):
        classes = tuple(name.strip() for name in _names_in("ADE20KDataset"))
        return MaskCoding(classes, tuple(range(1, 151)), (0, IGNORED))
    if pair.mask.stem.endswith("_gtFine_labelTrainIds"):
        return MaskCoding(_names_in("CityscapesDataset"), tuple(range(19)), (IGNORED,))
    if pair.mask.stem.endswith("_gtFine_labelIds"):
        scored = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)
        unscored = tuple(value for value in range(34) if value not in scored)
        return MaskCoding(_names_in("CityscapesDataset"), scored, unscored)
    return None


def _names_in(dataset: str) -> tuple[str, ...]:
    from mmseg import datasets  # a slow import, which other data does not need

    return tuple(getattr(datasets, dataset).METAINFO["classes"])


def choose_labels(
    found: Mapping[int, Path], classes: Sequence[str] | int | None, ignore_index: int | None
) -> MaskCoding:
    """Returns the coding for index masks that hold the values in `found`.

    Given classes take the values from 0 up, skipping the ignored one, unless the masks hold spread
    grey levels. Without `classes`, each value found is a class.
    """
    size = classes if isinstance(classes, int | None) else len(classes)
    ignored: tuple[int, ...] = (IGNORED if ignore_index is None else ignore_index,)
    if found.keys() == _BLACK_AND_WHITE and ignore_index is None and size in (None, 2):
        values = sorted(_BLACK_AND_WHITE)
        ignored = ()
        classes = classes if isinstance(classes, Sequence) else ("background", "foreground")
    elif size is None:
        values = sorted(found.keys() - set(ignored))
        if len(values) > MOST_GUESSED_CLASSES:
            raise UserError(
                f"{found[values[-1]]}: the masks hold {len(values)} values, as smoothed or resized "
                "masks do. If each is a class, say how many there are with --classes"
            )
    elif not 2 <= size <= IGNORED:
        raise UserError(f"--classes: needs 2 to {IGNORED}, the background included, not {size}")
    else:
        values = list(islice((value for value in count() if value not in ignored), size))
        levels = sorted(found.keys() - {ignore_index})
        if len(levels) == size and are_grey_levels(levels):
            values = levels
            ignored = tuple({*ignored} - {*levels})
    names = classes if isinstance(classes, Sequence) else map(str, values)
    labels = MaskCoding(tuple(names), tuple(values), ignored)
    if len(values) < 2 and found.keys() != _BLACK_AND_WHITE:
        raise UserError(
            f"{next(iter(found.values())).parent}: the masks hold only {_listed(sorted(found))}, "
            "which makes fewer than two classes"
        )
    return labels


def are_grey_levels(values: Sequence[int]) -> bool:
    """Whether the sorted values are spread out to be visible, as 0, 128 and 255 are."""
    return len(values) > 1 and all(b - a >= _LEAST_GREY_STEP for a, b in pairwise(values))


def _listed(values: Sequence[int]) -> str:
    if len(values) > 3 and list(values) == list(range(values[0], values[-1] + 1)):
        return f"{values[0]} to {values[-1]}"
    return ", ".join(map(str, values[:20])) + (", …" if len(values) > 20 else "")
