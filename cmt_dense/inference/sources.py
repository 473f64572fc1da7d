"""Lists the files, folders and arrays to predict on, and reads their frames."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from PIL import Image, ImageOps

from cmt_dense.data.files import VIDEO_SUFFIXES, Unused, is_image, walk, why_unreadable
from cmt_dense.data.names import folded
from cmt_dense.errors import UserError
from cmt_dense.media.header import MAX_PIXELS, Encoded, ImageFile, Moment, Size, is_tiff
from cmt_dense.media.images import read_header, read_pages
from cmt_dense.media.pixels import PLAIN, PixelRule
from cmt_dense.media.streams import Stream, is_stream

if TYPE_CHECKING:
    from torch import Tensor

NO_MEDIA = "it is no image or video"
Input: TypeAlias = (
    "str | os.PathLike[str] | bytes | Encoded | int | np.ndarray | Image.Image | Tensor"
)


def _is_tensor(given: object) -> bool:
    """Imports no PyTorch: a program that has a tensor has done that already."""
    return isinstance(given, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_array(pixels: Any, name: str, rule: PixelRule) -> np.ndarray:
    """Converts an array, a tensor or a Pillow image to an array of [height, width, bands]."""
    if _is_tensor(pixels):
        pixels = _from_tensor(pixels, name, rule)
    if isinstance(pixels, Image.Image):
        pixels = _from_pillow(pixels, name, rule)
    if not isinstance(pixels, np.ndarray):
        raise UserError(
            f"{name}: is of type {type(pixels).__name__}, not a path, array, tensor, image or bytes"
        )
    shape = pixels.shape
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or not _fits(pixels.shape[2], rule) or not pixels.size:
        wanted = (
            f"[height, width, {rule.file_bands}]"
            if rule.bands
            else "[height, width] or [height, width, RGB]"
        )
        raise UserError(f"{name}: has the shape {shape}, not {wanted}")
    if pixels.dtype.kind not in "uif":
        raise UserError(f"{name}: holds {pixels.dtype}, not uint8 or uint16")
    if shape[0] * shape[1] > MAX_PIXELS:
        raise UserError(f"{name}: is over the limit of {MAX_PIXELS:,} pixels")
    return pixels


def _fits(bands: int, rule: PixelRule) -> bool:
    return not rule.fault(bands) if rule.bands else bands in (1, 3, 4)


def _from_pillow(image: Image.Image, name: str, rule: PixelRule) -> np.ndarray:
    is_deep = image.mode.startswith(("I", "F"))
    file = Path(getattr(image, "filename", "") or "")
    was_deep = any(
        ";16" in str(tile[3])
        for tile in getattr(image, "tile", ())
        if image.format in ("PNG", "TIFF")
    )
    if not is_deep and (was_deep or (file.is_file() and read_header(file).is_deep)):
        raise UserError(
            f"{name}: Pillow keeps only the high byte of 16-bit colour. Pass the file's path"
        )
    upright = ImageOps.exif_transpose(image)
    has_bands = rule.count == len(image.getbands()) and image.mode in ("L", "LA", "RGBA")
    return np.asarray(upright if is_deep or has_bands else upright.convert("RGB"))


def _from_tensor(pixels: "Tensor", name: str, rule: PixelRule) -> np.ndarray:
    """Converts a channels-first tensor. Floats run from 0 to 1, unless the model has a range."""
    if not (pixels.ndim == 2 or (pixels.ndim == 3 and _fits(len(pixels), rule))):
        first = rule.file_bands if rule.bands else "RGB"
        raise UserError(
            f"{name}: a tensor must be [{first}, height, width], not {list(pixels.shape)}"
        )
    pixels = pixels.detach().cpu()
    pixels = pixels.float() if pixels.is_floating_point() else pixels
    if pixels.is_floating_point() and not rule.ranges:
        pixels = (pixels * 255).round()
        if not ((pixels >= 0) & (pixels <= 255)).all():
            raise UserError(
                f"{name}: a float tensor must hold values from 0 to 1. Do not normalise it, since "
                "the model does that"
            )
        pixels = pixels.byte()
    return (pixels.permute(1, 2, 0) if pixels.ndim == 3 else pixels).numpy()


@dataclass(frozen=True, eq=False)
class Source:
    """One input to predict on: an image file or its bytes, a video, a stream, or pixels."""

    name: str  # a relative path, which no other source has
    path: Path | None = None
    pixels: Any = None
    stem: str = ""  # for the files written about it; unique even where case is ignored
    labelled: Size | None = None  # the size in its labels, which can overrule an EXIF rotation
    rule: PixelRule = PLAIN
    encoded: Encoded | None = None
    stream: Stream | None = None
    sequence: str | None = None  # with --track, the stem of the video or the folder that it is in
    position: int | None = None  # an image's frame in that sequence

    @property
    def is_video(self) -> bool:
        return self.path is not None and self.path.suffix.lower() in VIDEO_SUFFIXES

    @property
    def file(self) -> ImageFile | None:
        return self.path or self.encoded

    @cached_property
    def pages(self) -> int:
        """The number of pages to predict on, which is 1 except for a TIFF stack."""
        with suppress(UserError):  # an unreadable file is reported when it is predicted on
            if self.file and is_tiff(self.file):
                header = read_header(self.file)
                return 1 if header.gives_extra_bands(self.rule.count) else header.pages
        return 1

    @property
    def has_frames(self) -> bool:
        return self.stream is not None or self.is_video or self.pages > 1

    def count(self) -> int:
        if self.path and self.is_video:
            from cmt_dense.media.video import count_frames  # FFmpeg is slow to load

            return count_frames(self.path)
        return self.pages

    def frames(self) -> Iterator[tuple[np.ndarray, Moment | None]]:
        """Yields each frame with its raw values and bands, and its time if it is from a video."""
        if self.stream is not None:
            yield from self.stream.frames()
        elif self.file is None:
            yield as_array(self.pixels, self.name, self.rule), None
        elif self.path and self.is_video:
            from cmt_dense.media.video import read_frames

            yield from read_frames(self.path)
        else:
            yield from ((x, None) for x in read_pages(self.file, self.labelled, self.rule.count))


def list_sources(
    inputs: Iterable[Any],
    rule: PixelRule = PLAIN,
    unused: list[Unused] | None = None,
) -> list[Source]:
    """Returns a source for each array and each distinct file. Folders are searched at any depth.

    Files in them that are not images or videos are added to `unused`.
    """
    sources: dict[object, Source] = {}
    for number, given in enumerate(_flattened(inputs)):
        if is_stream(given):
            stream = Stream(given)
            stem = re.sub(r"[^\w.-]+", "_", stream.name.rpartition("://")[2]).strip("._")[:100]
            sources[number] = Source(stream.name, stem=stem, rule=rule, stream=stream)
            continue
        if isinstance(given, bytes | bytearray | memoryview):
            given = Encoded(f"bytes_{number}", bytes(given))
        if isinstance(given, Encoded):
            sources[number] = Source(f"bytes_{number}", rule=rule, encoded=given)
            continue
        if not isinstance(given, str | os.PathLike):
            sources[number] = Source(f"array_{number}", pixels=given, rule=rule)
            continue
        path = Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100 (keeps links' names)
        if path.is_dir():
            files, others = _sorted_out(path)
            if unused is not None:
                unused.extend(others)
            if not files:
                cause = f". {others[0].path.name}: {others[0].reason}" if others else ""
                raise UserError(f"{given}: holds no images or videos{cause}")
        elif path.is_file():
            files = [path]
            path = path.parent
        else:
            raise UserError(f"{given}: no such file or folder")
        for file in files:
            sources.setdefault(file, Source(file.relative_to(path).as_posix(), file, rule=rule))
    if not sources:
        raise UserError("there is nothing to predict on")
    if live := [source for source in sources.values() if source.stream]:
        if len(sources) > 1:
            raise UserError(f"{live[0].name}: a stream may never end, so it must be the only input")
        return live
    return _with_stems(_with_unique_names(list(sources.values())))


def in_sequences(sources: Iterable[Source]) -> list[Source]:
    """Returns the sources in order for tracking. The images of one folder are one sequence."""
    groups: dict[object, list[Source]] = {}
    for source in sources:
        key = source if source.has_frames else source.path and source.path.parent
        groups.setdefault(key, []).append(source)
    ordered = []
    taken = set()
    for first, *others in groups.values():
        name = first.stem if first.has_frames else first.stem.rpartition("/")[0]
        name = name or (first.path and first.path.parent.name) or "images"
        while folded(name) in taken:
            name += "_"
        taken.add(folded(name))
        for position, source in enumerate(sorted([first, *others], key=_by_number)):
            ordered.append(
                replace(source, sequence=name, position=None if source.has_frames else position)
            )
    return ordered


def _by_number(source: Source) -> list[Any]:
    """A key by which frame_2 comes before frame_10."""
    parts = re.split(r"([0-9]+)", source.path.name if source.path else "")
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def is_several(given: Any) -> bool:
    is_batch = (isinstance(given, np.ndarray) or _is_tensor(given)) and given.ndim == 4
    return is_batch or isinstance(given, list | tuple | Iterator)


def _sorted_out(folder: Path) -> tuple[list[Path], list[Unused]]:
    closed: dict[Path, str] = {}
    listed: dict[Path, list[Path]] = {}
    for parent, files in walk(folder, closed):
        listed.setdefault(parent.resolve(), files)
    files = []
    others = [Unused(*each) for each in closed.items()]
    for file in sorted(file for each in listed.values() for file in each):
        if is_image(file) or file.suffix.lower() in VIDEO_SUFFIXES:
            files.append(file)
        else:
            others.append(Unused(file, why_unreadable(file) or NO_MEDIA))
    return files, others


def _flattened(inputs: Iterable[Any]) -> Iterator[Any]:
    for given in inputs:
        yield from _flattened(given) if is_several(given) else [given]


def _with_unique_names(sources: list[Source]) -> list[Source]:
    """Returns the sources, with parent folders added to equal names until they differ."""
    while True:
        uses = Counter(source.name for source in sources)
        longer = []
        for source in sources:
            if uses[source.name] > 1 and source.path is not None:
                parts = source.path.parts[1:][-len(PurePosixPath(source.name).parts) - 1 :]
                source = replace(source, name="/".join(parts))
            longer.append(source)
        if [source.name for source in longer] == [source.name for source in sources]:
            return sources
        sources = longer


def _with_stems(sources: list[Source]) -> list[Source]:
    stems = [str(PurePosixPath(source.name).with_suffix("")) for source in sources]
    uses = Counter(map(folded, stems))
    taken = set()
    named = []
    for source, stem in zip(sources, stems, strict=True):
        if uses[folded(stem)] > 1:  # a.jpg and a.png, or A.jpg
            stem += PurePosixPath(source.name).suffix.replace(".", "_")
            while folded(stem) in taken or folded(stem) in uses:
                stem += "_"
        taken.add(folded(stem))
        named.append(replace(source, stem=stem))
    return named
