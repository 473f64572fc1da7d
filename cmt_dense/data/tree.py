"""Lists the files under one path of --data once, for every format to search."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Self

from cmt_dense.data.cache import once
from cmt_dense.data.files import is_image, walk
from cmt_dense.data.names import folded, split_named_in, split_of_path


class Tree:
    """The files under one path of --data.

    If the path is a file, that is the `only` label file, and its images are looked for nearby.
    """

    def __init__(self, given: Path) -> None:
        self.only = given if given.is_file() else None
        is_nested = given.parent.name.lower() == "annotations"
        self.root = given.parents[is_nested] if self.only else given
        self.closed: dict[Path, str] = {}  # the folders that cannot be listed, with the reason

    @classmethod
    def of(cls, given: Path) -> Self:
        return once(("tree", given), lambda: cls(given))

    @cached_property
    def folders(self) -> dict[Path, list[Path]]:
        """Maps each folder to its files. Parents come first."""
        return dict(walk(self.root, self.closed, with_predicted_masks=True))

    def labels(self, suffixes: Collection[str]) -> list[Path]:
        """Returns the files with one of `suffixes` that could be labels."""
        files = [[self.only]] if self.only else self.folders.values()
        return [file for listed in files for file in listed if file.suffix.lower() in suffixes]

    @cached_property
    def images(self) -> dict[str, list[Path]]:
        """Maps each case-folded stem to the images that have it."""
        found = defaultdict(list)
        for file in (file for files in self.folders.values() for file in files if is_image(file)):
            found[folded(file.stem)].append(file)
        return dict(found)

    def parts(self, path: Path) -> tuple[str, ...]:
        return path.relative_to(self.root).parts

    def split_of(self, path: Path) -> str:
        return split_of_path(self.parts(path))

    def batch_of(self, folder: Path, names: Collection[str]) -> Path:
        """Returns the folder that is read as one batch with `folder`.

        That is the nearest one at or above it that names a split or is in `names`, or else itself.
        """
        parts = self.parts(folder)
        ends = [n for n, part in enumerate(parts) if split_named_in(part) or part.lower() in names]
        return self.root.joinpath(*parts[: ends[-1] + 1]) if ends else folder
