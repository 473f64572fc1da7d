"""What a label format is."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from cmt_dense.data.once import once
from cmt_dense.data.problems import Problem
from cmt_dense.errors import UserError

Contents = TypeVar("Contents")
Item = TypeVar("Item")
Listing = tuple[list[Item], list[Problem]]  # of a format that labels each image as a whole file


class NoLabelsFound(UserError):
    """A folder holds nothing like the labels that were looked for."""


class Place(NamedTuple):
    """Where one split lies."""

    path: Path  # the file or folder that the format reads
    part: str | None  # which of the images under it
    images: Path  # what the labels' file names are relative to


@dataclass(frozen=True, eq=False)
class Format(Generic[Contents]):
    name: str  # as people call it, and as a run stores it
    expected: str  # completes "Expected …", for a folder that holds no format
    # From a file or folder to those of "train", "val" and "test" that are there, or else "all".
    find: Callable[[Path], dict[str, Place]]
    read: Callable[[Path, Any], Contents]  # from a place's path and part
    is_implied: bool = False  # by a split's paths, so that a run need not store the name

    def parse(self, path: Path, part: str | None) -> Contents:
        with _no_collection():
            return once((self.name, path, part), lambda: self.read(path, part))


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
