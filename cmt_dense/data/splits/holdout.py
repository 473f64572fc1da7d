"""Sets part of a data set aside for validation, where the data has no split of its own."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

from cmt_dense.data.files import folded
from cmt_dense.errors import UserError

VAL_SHARE = 0.2
_MARKS = 8
_ROBOFLOW_COPY = re.compile(r"\.rf\.[0-9a-f]{32}$")  # what tells an image's augmented copies apart


@dataclass(frozen=True)
class Holdout:
    """An image is held out if the hash of its name is at most `cut`.

    So the record is small, and no image changes sides when others are added, removed or reordered.
    """

    seed: int
    cut: str
    spared: tuple[str, ...]  # below the cut, but copies of a training image
    marks: tuple[str, ...]  # a few training images, to know the data by after it has moved

    @classmethod
    def draw(
        cls, images: Collection[Path], labelled: Iterable[Path], seed: int, share: float
    ) -> Self:
        """Holds out `share` of the `labelled` images, and others at the same rate."""
        hashes = sorted({_hash(seed, image.name) for image in labelled})
        count = min(max(1, round(share * len(hashes))), len(hashes) - 1)
        cut = hashes[count - 1] if count > 0 else ""
        spared: set[str] = set()
        for copies in _identical(images):
            twins = {_hash(seed, image.name) for image in copies}
            if max(twins) > cut:
                spared |= {twin for twin in twins if twin <= cut}
        if spared.issuperset(hashes[: max(count, 0)]):
            folder = next(iter(images), Path()).parent
            raise UserError(f"{folder}: too few distinct labelled images to set some aside as val")
        return cls(seed, cut, tuple(sorted(spared)), tuple(hashes[count:][-_MARKS:]))

    def side_of(self, name: str) -> str:
        value = _hash(self.seed, name)
        return "val" if value <= self.cut and value not in self.spared else "train"

    def was_drawn_from(self, names: Iterable[str]) -> bool:
        return any(_hash(self.seed, name) in self.marks for name in names)

    def to_config(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_config(cls, values: Mapping[str, Any] | None) -> Self | None:
        if not values:
            return None
        return cls(values["seed"], values["cut"], tuple(values["spared"]), tuple(values["marks"]))


def _hash(seed: int, name: str) -> str:
    """Of the stem alone, so that the same images split alike in every format."""
    stem = _ROBOFLOW_COPY.sub("", folded(PurePosixPath(name).stem))
    return hashlib.sha256(f"{seed}/{stem}".encode(errors="surrogatepass")).hexdigest()[:16]


def _identical(images: Iterable[Path]) -> list[list[Path]]:
    by_size, by_contents = defaultdict(list), defaultdict(list)
    for image in filter(Path.is_file, images):
        by_size[image.stat().st_size].append(image)
    for image in (image for group in by_size.values() if len(group) > 1 for image in group):
        with image.open("rb") as file:
            by_contents[hashlib.file_digest(file, "sha256").digest()].append(image)
    return [group for group in by_contents.values() if len(group) > 1]
