"""Lists the files under one path of --data once, for every format to search."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from cmt_dense.data.cache import once
from cmt_dense.data.files import is_image, walk
from cmt_dense.data.names import WHOLE, folded, is_only_split, split_named_in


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
        return split_below(self.root, path)

    def batch_of(self, folder: Path, names: Collection[str]) -> Path:
        """Returns the folder that is read as one batch with `folder`.

        That is the nearest one at or above it that names a split or is in `names`, or else itself.
        """
        parts = self.parts(folder)
        splits = splits_along(self.root, folder)
        ends = [n for n, part in enumerate(parts) if splits[n] or part.lower() in names]
        return self.root.joinpath(*parts[: ends[-1] + 1]) if ends else folder


def split_below(root: Path, path: Path) -> str:
    """Returns the split that the deepest part of `path` below `root` names, or else `WHOLE`."""
    return next(filter(None, reversed(splits_along(root, path))), WHOLE)


def splits_along(root: Path, path: Path) -> list[str | None]:
    """Returns the split that each part of `path` below `root` names, if any.

    A name such as blood_test counts only if a name nearby is another split's.
    """
    splits = []
    parts = path.relative_to(root).parts
    for depth, name in enumerate(parts):
        split = split_named_in(name)
        if split and not is_only_split(name):
            near = root.joinpath(*parts[: max(0, depth - 1)]), "*/*" if depth else "*"
            split = split if once(near, partial(_splits_in, *near)) - {split} else None
        splits.append(split)
    return splits


def _splits_in(folder: Path, pattern: str) -> set[str]:
    with suppress(OSError):
        names = (path.name for path in folder.glob(pattern) if not is_image(path))
        return set(filter(None, map(split_named_in, names)))
    return set()
