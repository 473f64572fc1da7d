"""What a label format is."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from cmt_dense.data.names import WHOLE
from cmt_dense.data.once import once, reading_once
from cmt_dense.data.problems import Problem
from cmt_dense.data.tree import Tree
from cmt_dense.errors import UserError

Contents = TypeVar("Contents")
Item = TypeVar("Item")


@dataclass(frozen=True)
class Listing(Generic[Item]):
    """Of a format that labels each image as a whole file."""

    items: list[Item]
    problems: list[Problem]
    sources: tuple[Path, ...] = ()  # the other files that were read


class NoLabelsFound(UserError):
    """A folder holds nothing like the labels that were looked for."""


class Place(NamedTuple):
    """Where one split lies. A run stores this, and reads it again."""

    path: Path  # the file or folder that the format reads
    part: str | None  # which of the images under it
    images: Path  # what the labels' file names are relative to


class Found(NamedTuple):
    place: Place
    split: str = WHOLE  # "train", "val" or "test", if the data says so
    export: Path | None = (
        None  # the same for the splits of one export; by default, the place's path
    )
    sources: tuple[Path, ...] = ()  # the files that led there
    passed_over: str | None = None  # why it is not to be read


@dataclass(frozen=True, eq=False)
class Format(Generic[Contents]):
    name: str  # as people call it, and as a run stores it
    key: str  # for --format
    find: Callable[[Tree], Iterable[Found]]  # every export of this format, at any depth
    read: Callable[[Place], Contents]
    is_implied: bool = False  # by a split's paths, so that a run need not store the name
    has_masks: bool = True  # it can outline an object
    only_on_request: bool = False

    def parse(self, place: Place) -> Contents:
        with _no_collection(), reading_once():
            return once((self.name, place), lambda: self.read(place))


@contextmanager
def _no_collection() -> Iterator[None]:
    """Annotations hold no cycles, and searching millions of them for some doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
