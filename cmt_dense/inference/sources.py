"""Lists what a user gives to predict on, under names that stay apart, and reads its frames."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from cmt_dense.data.files import IMAGE_SUFFIXES, files_under, folded
from cmt_dense.data.media.images import MAX_PIXELS, Size, read_image, to_eight_bits
from cmt_dense.data.media.video import VIDEO_SUFFIXES, count_frames, read_frames
from cmt_dense.errors import UserError

Input = str | os.PathLike[str] | np.ndarray | Image.Image | Tensor


@dataclass(frozen=True, eq=False)
class Source:
    name: str  # a relative path, which no other source has
    path: Path | None = None
    pixels: Any = None
    stem: str = ""  # for the files written about it; unique even where case is ignored
    labelled: Size | None = None  # the size in its labels, which can overrule an EXIF rotation

    @property
    def is_video(self) -> bool:
        return self.path is not None and self.path.suffix.lower() in VIDEO_SUFFIXES

    def count(self) -> int:
        return count_frames(self.path) if self.path and self.is_video else 1

    def frames(self) -> Iterator[np.ndarray]:
        """As RGB. An image has one."""
        if self.path is None:
            yield as_rgb(self.pixels, self.name)
        elif self.is_video:
            yield from read_frames(self.path)
        else:
            yield read_image(self.path, self.labelled)


def list_sources(inputs: Iterable[Any], skipped: Iterable[Path] = ()) -> list[Source]:
    """Folders are searched at any depth, but not inside `skipped`. A file counts once."""
    sources: dict[object, Source] = {}
    skipped = [folder.resolve() for folder in skipped]
    for number, given in enumerate(_flattened(inputs)):
        if not isinstance(given, str | os.PathLike):
            sources[number] = Source(f"array_{number}", pixels=given)
            continue
        path = Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100 (keeps links' names)
        if path.is_dir():
            files = files_under(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
            files = [f for f in files if not any(map(f.resolve().is_relative_to, skipped))]
            if not files:
                raise UserError(f"{given}: holds no images or videos")
        elif path.is_file():
            files, path = [path], path.parent
        else:
            raise UserError(f"{given}: no such file or folder")
        for file in files:
            sources.setdefault(file, Source(file.relative_to(path).as_posix(), file))
    if not sources:
        raise UserError("there is nothing to predict on")
    return _with_stems(_with_unique_names(list(sources.values())))


def as_rgb(pixels: Any, name: str = "the image") -> np.ndarray:
    """By the rules for files: grey is repeated, alpha is dropped, and 16 bits are scaled."""
    if isinstance(pixels, Tensor):
        pixels = _from_tensor(pixels, name)
    if isinstance(pixels, Image.Image):
        upright = ImageOps.exif_transpose(pixels)
        pixels = np.asarray(
            upright if upright.mode.startswith(("I", "F")) else upright.convert("RGB")
        )
    if not isinstance(pixels, np.ndarray):
        raise UserError(
            f"{name}: is of type {type(pixels).__name__}, not a path, array, tensor or image"
        )
    shape, pixels = pixels.shape, pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise UserError(
            f"{name}: has the shape {shape}, not [height, width] or [height, width, RGB]"
        )
    if pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise UserError(f"{name}: holds {pixels.dtype}, not uint8 or uint16")
    if shape[0] * shape[1] > MAX_PIXELS:
        raise UserError(f"{name}: is over the limit of {MAX_PIXELS:,} pixels")
    pixels = to_eight_bits(pixels[..., :3])
    return np.ascontiguousarray(pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels)


def is_several(given: object) -> bool:
    is_batch = isinstance(given, np.ndarray | Tensor) and given.ndim == 4
    return is_batch or isinstance(given, list | tuple | Iterator)


def _flattened(inputs: Iterable[Any]) -> Iterator[Any]:
    for given in inputs:
        yield from _flattened(given) if is_several(given) else [given]


def _from_tensor(pixels: Tensor, name: str) -> np.ndarray:
    """As torchvision has images: channels first, and floats from 0 to 1."""
    if not (pixels.ndim == 2 or (pixels.ndim == 3 and len(pixels) in (1, 3, 4))):
        raise UserError(f"{name}: a tensor must be [RGB, height, width], not {list(pixels.shape)}")
    pixels = pixels.detach().cpu()
    if pixels.is_floating_point():
        pixels = (pixels.float() * 255).round()
        if not ((pixels >= 0) & (pixels <= 255)).all():
            raise UserError(
                f"{name}: a float tensor must hold values from 0 to 1. Do not normalise it, since "
                "the model does that"
            )
        pixels = pixels.byte()
    return (pixels.permute(1, 2, 0) if pixels.ndim == 3 else pixels).numpy()


def _with_unique_names(sources: list[Source]) -> list[Source]:
    """Files of one name gain as many of their folders as it takes."""
    while True:
        uses, longer = Counter(source.name for source in sources), []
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
    uses, taken, named = Counter(map(folded, stems)), set(), []
    for source, stem in zip(sources, stems, strict=True):
        if uses[folded(stem)] > 1:  # a.jpg and a.png, or A.jpg
            stem += PurePosixPath(source.name).suffix.replace(".", "_")
            while folded(stem) in taken or folded(stem) in uses:
                stem += "_"
        taken.add(folded(stem))
        named.append(replace(source, stem=stem))
    return named
