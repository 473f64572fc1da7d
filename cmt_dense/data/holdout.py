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
_SAYS_NOTHING = ("images", "image", "imgs", "img", "frames", "jpegimages", "data", "default")

VAL_SHARE = 0.2
_MARKS = 8
_DIGITS = 16
_HASHED_ROBOFLOW_COPY = re.compile(
    r"\.rf\.[0-9a-f]{32}$"
)  # what tells an image's augmented copies apart


def group_of(image: PurePath, pattern: str = BY_VIDEO) -> str | None:
    """`pattern` is looked for in the name, and then in the whole path."""
    if pattern == BY_FOLDER:
        return _folder_of(image)
    for text in (image.name, image.as_posix()) if pattern else ():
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
    return next((n for n in names if n not in _SAYS_NOTHING and not split_called(n)), "/")


@dataclass(frozen=True)
class Holdout:
    """An image is held out if the hash of its name, or of its group, is at most `cut`.

    So the record is small, and no image changes sides when others are added, removed or reordered.
    """

    seed: int
    cut: str
    spared: tuple[str, ...]  # below the cut, but trained on
    marks: tuple[str, ...]  # a few images, to know the data by after it has moved
    group: str | None = None  # as --group; None leaves each image to itself
    taken: tuple[str, ...] = ()  # above the cut, but held out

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

        The `settled` ones have their side already, from another batch.
        """
        distinct = {(_hash(seed, image, group), _hash(seed, image, None)) for image in labelled}
        sizes = Counter(value for value, _ in distinct)
        if len(sizes) > 1:
            held = _held_out(sizes, share)
            cut = max(held)
            spared = {value for value in sizes if value not in held}
        else:  # it cannot be split, so chance sends it to one side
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
        """The share of its marks that are among `images`."""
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
    """The lowest hashes, passing over any group that would overshoot."""
    total = sum(sizes.values())
    held = set[str]()
    wanted = min(max(1, round(share * total)), total - 1)
    for value in sorted(sizes):
        if sizes[value] < 2 * wanted and len(held) < len(sizes) - 1:
            held.add(value)
            wanted -= sizes[value]
    return held or {min(sorted(sizes), key=sizes.__getitem__)}


def _hash(seed: int, image: str | PurePath, pattern: str | None) -> str:
    """Of the stem alone, so that the same images split alike in every format."""
    group = None if pattern is None else group_of(PurePath(image), pattern)
    name = (
        f"group/{group}" if group else _HASHED_ROBOFLOW_COPY.sub("", folded(PurePath(image).stem))
    )
    return hashlib.sha256(f"{seed}/{name}".encode(errors="surrogatepass")).hexdigest()[:_DIGITS]


def identical(images: Iterable[Path]) -> list[list[Path]]:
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
    return image  # the checks name it
