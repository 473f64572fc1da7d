"""Sets part of a batch aside for validation, and keeps each group of images on one side."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, Self

from cmt_dense.data.cache import once
from cmt_dense.data.names import folded, split_called

BY_VIDEO = ""
BY_FOLDER = "folder"
_ROBOFLOW_COPY = re.compile(r"(?:_(?:jpe?g|png|bmp|tiff?|webp))*\.rf\.[0-9a-f]{32}$")
_VIDEO = r"(?:.*[^a-z])?(?:video|vid|clip|movie|seq|sequence)(?![a-z])"
_FRAMES = [
    re.compile(pattern)
    for pattern in (
        r"(.+[-_.](?:mp4|mov|avi|mkv|webm|m4v|mpg|wmv))[-_ #t=]+[\d.]+",  # IMG_12_MOV-3
        r"(|.*[^a-z])frame[-_ ]*\d+",  # reef_frame_0012
        rf"({_VIDEO}.*[^-_ ])[-_ ]+f?\d+",  # video3_0012
    )
]
_GENERIC_FOLDERS = ("images", "image", "imgs", "img", "frames", "jpegimages", "data", "default")

VAL_SHARE = 0.2
_MARKS = 8
_DIGITS = 16
_MOVED_DIGITS = 10
_MOST_DEPTH = 3
# The suffix that tells Roboflow's augmented copies of one image apart.
_HASHED_ROBOFLOW_COPY = re.compile(r"\.rf\.[0-9a-f]{32}$")


def group_of(image: PurePath, pattern: str = BY_VIDEO) -> str | None:
    """Returns the name of the image's group, such as its video, or None if it is in none.

    `pattern` is searched for in the file name, then in the whole path. If it does not match, the
    usual names of video frames are tried.
    """
    if pattern == BY_FOLDER:
        return _folder_of(image)
    if pattern:
        for text in (image.name, image.as_posix()):
            if match := re.search(pattern, text, re.IGNORECASE):
                return folded("/".join(filter(None, match.groups())) or match[0])
    stem = _ROBOFLOW_COPY.sub("", folded(image.stem))
    if match := next(filter(None, (each.fullmatch(stem) for each in _FRAMES)), None):
        return match[1].strip("-_ .") or _folder_of(image)
    is_frame = re.fullmatch(r"[a-z_]*\d+", stem) and re.fullmatch(
        rf"{_VIDEO}.*\d", _folder_of(image)
    )
    return _folder_of(image) if is_frame else None


def _folder_of(image: PurePath) -> str:
    return next(_folders_of(image), "/")


def _folders_of(image: PurePath) -> Iterator[str]:
    """Yields the folders above an image whose names say something, the nearest first."""
    names = (folded(name) for name in reversed(image.parts[:-1]))
    return (name for name in names if name not in _GENERIC_FOLDERS and not split_called(name))


@dataclass(frozen=True)
class Holdout:
    """A rule that assigns each image to train or to val.

    An image is held out if the hash of its name, or of its group, is at most `cut`. So the record
    is small, and no image changes sides when others are added, removed or reordered.
    """

    seed: int
    cut: str
    spared: tuple[str, ...]  # hashes at or below the cut that are trained on anyway
    marks: tuple[str, ...]  # a few hashes, by which the data is recognised after it has moved
    group: str | None = None  # the pattern of --group; None turns grouping off
    taken: tuple[str, ...] = ()  # hashes above the cut that are held out anyway
    # The beginnings of the hashes that take the other side, to stay with their near copies. One
    # string, since a set of videos has thousands.
    moved: str = ""
    depth: int = 0  # the folders that count as part of a name, where names repeat

    @classmethod
    def draw(
        cls,
        images: Collection[Path],
        labelled: Iterable[Path],
        seed: int,
        share: float,
        group: str | None = BY_VIDEO,
        settled: Mapping[Path, str] | None = None,
        bundles: Mapping[Path, Path] | None = None,
    ) -> Self:
        """Holds out `share` of the `labelled` images, and others at the same rate.

        Args:
            settled: Maps images to the side that they must take.
            bundles: Maps the images that must share a side to one of them.
        """
        depth = max(range(_MOST_DEPTH + 1), key=lambda n: len({_name(x, n) for x in images}))
        hashes = {image: _hash(seed, image, group, depth) for image in images}
        units = _units(hashes, bundles or {})
        distinct = {(units[hashes[image]], _name(image, depth)) for image in labelled}
        sizes = Counter(value for value, _ in distinct)
        sides = {units[hashes[image]]: side for image, side in (settled or {}).items()}
        free = {value: size for value, size in sizes.items() if sides.get(value) != "train"}
        if len(sizes) > 1 and free:
            held = _held_out(free, share * sizes.total(), may_take_all=len(free) < len(sizes))
            cut = max(held)
            sides = {value: "val" if value in held else "train" for value in sizes} | sides
        else:  # a single group cannot be split, so its hash decides its side
            cut = f"{round(share * 16**_DIGITS):0{_DIGITS}x}"
        marks = sorted({*hashes.values()}, key=lambda value: (value > cut, value))
        drawn = cls(seed, cut, (), tuple(marks[-_MARKS:]), group, depth=depth)
        sides = {unit: "val" if unit <= cut else "train" for unit in units.values()} | sides
        return drawn.giving({image: sides[units[hashes[image]]] for image in images})

    def giving(self, sides: Mapping[Path, str]) -> Self:
        """Returns the rule with an exception for each image that it would put on another side."""
        wrong = (image for image, side in sides.items() if self.side_of(image) != side)
        moved = self._moved ^ {self._hash(image)[:_MOVED_DIGITS] for image in wrong}
        return replace(self, moved="".join(sorted(moved)))

    def side_of(self, image: str | PurePath) -> str:
        value = self._hash(image)
        is_held = value not in self.spared if value <= self.cut else value in self.taken
        return "val" if is_held != (value[:_MOVED_DIGITS] in self._moved) else "train"

    def likeness(self, images: Iterable[str | PurePath]) -> float:
        """Returns the share of `marks` that are found among `images`."""
        return len({*self.marks} & {*map(self._hash, images)}) / max(1, len(self.marks))

    def to_config(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_config(cls, values: Mapping[str, Any] | None) -> Self | None:
        if not values:
            return None
        spared, marks, taken = (tuple(values.get(k, ())) for k in ("spared", "marks", "taken"))
        added = str(values.get("moved", "")), int(values.get("depth", 0))
        return cls(values["seed"], values["cut"], spared, marks, values.get("group"), taken, *added)

    @cached_property
    def _moved(self) -> frozenset[str]:
        return frozenset(re.findall(f".{{{_MOVED_DIGITS}}}", self.moved))

    def _hash(self, image: str | PurePath) -> str:
        return _hash(self.seed, image, self.group, self.depth)


def _units(hashes: Mapping[Path, str], bundles: Mapping[Path, Path]) -> dict[str, str]:
    """Maps each hash to one that stands for all those that bundles join it to."""
    from scipy.cluster.hierarchy import DisjointSet  # reading a holdout needs no SciPy

    joined = DisjointSet(hashes.values())
    first: dict[Path, str] = {}
    for image in hashes.keys() & bundles.keys():
        joined.merge(hashes[image], first.setdefault(bundles[image], hashes[image]))
    # Hashed again, since the least of many hashes is nearly always below the cut.
    names = ((x, _short_hash(min(x)) if len(x) > 1 else min(x)) for x in joined.subsets())
    return {value: name for values, name in names for value in values}


def _held_out(sizes: Mapping[str, int], count: float, may_take_all: bool) -> set[str]:
    """Returns the lowest hashes that make up `count`, skipping any group that would overshoot."""
    held = set[str]()
    wanted = min(max(1, round(count)), sum(sizes.values()) - (not may_take_all))
    for value in sorted(sizes):
        if sizes[value] < 2 * wanted and len(held) < len(sizes) - (not may_take_all):
            held.add(value)
            wanted -= sizes[value]
    return held or {min(sorted(sizes), key=sizes.__getitem__)}


def _hash(seed: int, image: str | PurePath, pattern: str | None, depth: int) -> str:
    """Hashes the image's group, or else its stem, so that it splits alike in every format."""
    image = image if isinstance(image, PurePath) else PurePath(image)
    group = None if pattern is None else group_of(image, pattern)
    return _short_hash(f"{seed}/group/{group}" if group else f"{seed}/{_name(image, depth)}")


def _name(image: PurePath, depth: int) -> str:
    folders = islice(_folders_of(image), depth)
    return "/".join([_HASHED_ROBOFLOW_COPY.sub("", folded(image.stem)), *folders])


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:_DIGITS]


def identical(images: Iterable[Path]) -> list[list[Path]]:
    """Returns the groups of files that have the same bytes."""
    by_size = defaultdict(list)
    by_contents = defaultdict(list)
    for image in filter(Path.is_file, dict.fromkeys(images)):
        by_size[image.stat().st_size].append(image)
    for image in (image for group in by_size.values() if len(group) > 1 for image in group):
        by_contents[once(("digest", image), partial(_digest, image))].append(image)
    return [group for group in by_contents.values() if len(group) > 1]


def _digest(image: Path) -> bytes | Path:
    with suppress(OSError), image.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
    return image  # an unreadable file matches no other; the checks report it
