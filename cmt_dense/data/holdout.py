"""Sets part of a batch aside for validation, and keeps a video's frames on one side."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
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
    names = (folded(name) for name in reversed(image.parent.parts))
    return next((n for n in names if n not in _GENERIC_FOLDERS and not split_called(n)), "/")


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

    @classmethod
    def draw(
        cls,
        images: Collection[Path],
        labelled: Iterable[Path],
        seed: int,
        share: float,
        group: str | None = BY_VIDEO,
        settled: Mapping[Path, str] | None = None,
    ) -> Self:
        """Holds out `share` of the `labelled` images, and others at the same rate.

        `settled` maps images to the side that another batch has already given them.
        """
        distinct = {(_hash(seed, image, group), _hash(seed, image, None)) for image in labelled}
        sizes = Counter(value for value, _ in distinct)
        if len(sizes) > 1:
            held = _held_out(sizes, share)
            cut = max(held)
            spared = {value for value in sizes if value not in held}
        else:  # a single group cannot be split, so its hash decides its side
            cut = f"{round(share * 16**_DIGITS):0{_DIGITS}x}"
            spared = set()
        for copies in identical(images):
            twins = {_hash(seed, image, group) for image in copies}
            if max(twins) > cut or twins & spared:
                spared |= twins
        sides = {_hash(seed, image, group): side for image, side in (settled or {}).items()}
        sides = dict.fromkeys(spared, "train") | sides
        return cls(
            seed,
            cut,
            tuple(sorted(v for v, side in sides.items() if side == "train" and v <= cut)),
            tuple(([v for v in sorted(sizes) if v > cut] or sorted(sizes))[-_MARKS:]),
            group,
            tuple(sorted(v for v, side in sides.items() if side == "val" and v > cut)),
        )

    def side_of(self, image: str | PurePath) -> str:
        value = _hash(self.seed, image, self.group)
        is_held = value not in self.spared if value <= self.cut else value in self.taken
        return "val" if is_held else "train"

    def likeness(self, images: Iterable[str | PurePath]) -> float:
        """Returns the share of `marks` that are found among `images`."""
        found = {*self.marks} & {_hash(self.seed, image, self.group) for image in images}
        return len(found) / max(1, len(self.marks))

    def to_config(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_config(cls, values: Mapping[str, Any] | None) -> Self | None:
        if not values:
            return None
        spared, marks, taken = (tuple(values.get(k, ())) for k in ("spared", "marks", "taken"))
        return cls(values["seed"], values["cut"], spared, marks, values.get("group"), taken)


def _held_out(sizes: Mapping[str, int], share: float) -> set[str]:
    """Returns the lowest hashes that make up `share`, skipping any group that would overshoot."""
    total = sum(sizes.values())
    held = set[str]()
    wanted = min(max(1, round(share * total)), total - 1)
    for value in sorted(sizes):
        if sizes[value] < 2 * wanted and len(held) < len(sizes) - 1:
            held.add(value)
            wanted -= sizes[value]
    return held or {min(sorted(sizes), key=sizes.__getitem__)}


def _hash(seed: int, image: str | PurePath, pattern: str | None) -> str:
    """Hashes the image's group, or else its stem, so that it splits alike in every format."""
    group = None if pattern is None else group_of(PurePath(image), pattern)
    name = (
        f"group/{group}" if group else _HASHED_ROBOFLOW_COPY.sub("", folded(PurePath(image).stem))
    )
    return hashlib.sha256(f"{seed}/{name}".encode(errors="surrogatepass")).hexdigest()[:_DIGITS]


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
