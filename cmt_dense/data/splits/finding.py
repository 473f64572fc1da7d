"""Finds the splits in a folder, by trying each format of one kind of labels."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from cmt_dense.data.files import is_data
from cmt_dense.data.formats import CLASS_FORMATS, MASK_FORMATS, OBJECT_FORMATS
from cmt_dense.data.formats.base import Format, NoLabelsFound
from cmt_dense.data.formats.class_folders import Example
from cmt_dense.data.formats.coco import json_files
from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.splits.split import ListedSplit, ObjectSplit, Split
from cmt_dense.errors import UserError

AnySplit = TypeVar("AnySplit", bound=Split)


@dataclass(frozen=True, eq=False)
class LabelKind(Generic[AnySplit]):
    noun: str  # completes "found no …"
    formats: Sequence[Format]
    split: type[AnySplit]

    def find(self, data: Path) -> dict[str, AnySplit]:
        """Those of "train", "val" and "test" that are there, or else "all", by absolute paths."""
        if not data.exists():
            names = ", ".join(each.name for each in self.formats)
            raise UserError(f"{data}: no such folder. --data takes {self.noun}: {names}")
        root = data.resolve()
        for each in self.formats:
            if places := each.find(root):
                return {name: self.split(each, *place) for name, place in places.items()}
        inside = [path for path in root.glob("*") if is_data(path.name)]
        if len(inside) == 1 and inside[0].is_dir() and not inside[0].is_symlink():
            with suppress(NoLabelsFound):
                return self.find(inside[0])  # as an archive unpacks
        strays = json_files(root)[:1] if self is OBJECTS else []
        raise NoLabelsFound(
            f"{data}: found no {self.noun}."
            + "".join(f" {path.name} is not a COCO file." for path in strays)
            + f" Expected {'; or '.join(each.expected for each in self.formats)}"
        )


OBJECTS = LabelKind("labelled objects", OBJECT_FORMATS, ObjectSplit)
MASKS = LabelKind[ListedSplit[Pair]](
    "images and masks, which semantic segmentation needs", MASK_FORMATS, ListedSplit
)
CLASSES = LabelKind[ListedSplit[Example]]("folder for each class", CLASS_FORMATS, ListedSplit)


def find_any(data: Path, kinds: Sequence[LabelKind]) -> tuple[LabelKind, dict[str, Any]]:
    """The first of `kinds` that `data` holds, and its splits."""
    refusals = []
    for kind in kinds:
        try:
            return kind, kind.find(data)
        except NoLabelsFound as error:
            refusals.append(error)
    others = ". Nor does it hold images/ with masks/, or a folder for each class"
    raise UserError(f"{refusals[0]}{others * (len(kinds) > 1)}")
