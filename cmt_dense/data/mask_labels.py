"""Decides which value in a mask is which class."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any, Self

from mmseg.datasets import ADE20KDataset, CityscapesDataset

from cmt_dense.data.mask_folder import Pair
from cmt_dense.errors import UserError

IGNORED = 255  # the label that mmseg's losses, padding and metrics skip
_BLACK_AND_WHITE = {0, 255}
_MOST_GUESSED_CLASSES = 100


@dataclass(frozen=True)
class Labels:
    classes: tuple[str, ...]
    values: tuple[int, ...]  # each class's value in the masks
    ignored: tuple[int, ...]

    def to_metainfo(self) -> dict[str, Any]:
        """As a data set's `metainfo`, which every checkpoint then records."""
        return {"classes": self.classes, "mask_values": self.values, "mask_ignored": self.ignored}

    @classmethod
    def from_metainfo(cls, metainfo: Mapping[str, Any]) -> Self:
        classes = tuple(metainfo["classes"])
        values = tuple(metainfo.get("mask_values", range(len(classes))))
        return cls(classes, values, tuple(metainfo.get("mask_ignored", [IGNORED])))

    def describe(self) -> str:
        named = [f"{v} is {name!r}" for v, name in zip(self.values, self.classes, strict=True)]
        shown = ", ".join(named if len(named) <= 20 else [*named[:3], "…", named[-1]])
        if self.classes == tuple(map(str, self.values)):
            shown = f"{_listed(self.values)}, which --classes can name"
        zero = "a class" if 0 in self.values else "not a class"
        ignored = _listed(self.ignored) or "none"
        return f"{len(named)} classes: {shown}. Label 0 is {zero}. Ignored: {ignored}"

    def check(self, found: Mapping[int, Path]) -> None:
        """`found` gives each value in the masks, with a file that holds it."""
        if strays := sorted(found.keys() - {*self.values, *self.ignored}):
            path = found[strays[0]]
            raise UserError(
                f"{path}: holds {_listed([v for v in strays if found[v] == path])}, outside the "
                f"{len(self.classes)} classes ({_listed(self.values)}) and the ignored label "
                f"({_listed(self.ignored) or 'none'}). Pass --classes or --ignore-index"
            )
        if found.keys() == _BLACK_AND_WHITE and IGNORED in self.ignored:
            raise UserError(
                f"{found[IGNORED]}: the masks hold only 0 and 255, so ignoring 255 would leave one "
                "class. Pass two --classes, and no --ignore-index"
            )


def published_labels(pair: Pair) -> Labels | None:
    """The labels of ADE20K or Cityscapes, known by the names of their files."""
    if re.fullmatch(r"ADE_(train|val)_\d{8}", pair.mask.stem):
        classes = tuple(name.strip() for name in ADE20KDataset.METAINFO["classes"])
        return Labels(classes, tuple(range(1, 151)), (0, IGNORED))
    classes = tuple(CityscapesDataset.METAINFO["classes"])
    if pair.mask.stem.endswith("_gtFine_labelTrainIds"):
        return Labels(classes, tuple(range(19)), (IGNORED,))
    if pair.mask.stem.endswith("_gtFine_labelIds"):
        scored = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)
        return Labels(classes, scored, tuple(v for v in range(34) if v not in scored))
    return None


def choose_labels(
    found: Mapping[int, Path], classes: Sequence[str] | int | None, ignore_index: int | None
) -> Labels:
    """Given classes take the values from 0 up, skipping the ignored one; else each found is one."""
    size = classes if isinstance(classes, int | None) else len(classes)
    ignored: tuple[int, ...] = (IGNORED if ignore_index is None else ignore_index,)
    if found.keys() == _BLACK_AND_WHITE and ignore_index is None and size in (None, 2):
        values, ignored = sorted(_BLACK_AND_WHITE), ()
        classes = classes if isinstance(classes, Sequence) else ("background", "foreground")
    elif size is None:
        values = sorted(found.keys() - set(ignored))
        if len(values) > _MOST_GUESSED_CLASSES:
            raise UserError(
                f"{found[values[-1]]}: the masks hold {len(values)} values, as smoothed or resized "
                "masks do. If each is a class, say how many there are with --classes"
            )
    elif not 2 <= size <= IGNORED:
        raise UserError(f"--classes: needs 2 to {IGNORED}, the background included, not {size}")
    else:
        values = list(islice((value for value in count() if value not in ignored), size))
    names = classes if isinstance(classes, Sequence) else map(str, values)
    labels = Labels(tuple(names), tuple(values), ignored)
    labels.check(found)
    if len(values) < 2:
        raise UserError(
            f"{next(iter(found.values())).parent}: the masks hold only {_listed(sorted(found))}, "
            "which makes fewer than two classes"
        )
    return labels


def read_classes(words: Sequence[str]) -> list[str] | int:
    """What follows --classes: a count, a file with a name to a line, or the names."""
    if len(words) == 1 and words[0].isdecimal():
        return int(words[0])
    if len(words) == 1 and (words[0].lower().endswith(".txt") or "," not in words[0]):
        try:
            names = Path(words[0]).read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"--classes {words[0]}: takes a count, two or more names with the background "
                f"included, or a UTF-8 file with a name to a line ({error})"
            ) from error
    else:
        names = [name for word in words for name in word.split(",")]
    names = [name.strip() for name in names if name.strip()]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"--classes {' '.join(words)}: names {repeated!r} twice")
    return names


def _listed(values: Sequence[int]) -> str:
    if len(values) > 3 and list(values) == list(range(values[0], values[-1] + 1)):
        return f"{values[0]} to {values[-1]}"
    return ", ".join(map(str, values[:20])) + (", …" if len(values) > 20 else "")
