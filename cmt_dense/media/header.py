"""Describes an image before it is decoded: its file, its header, and its time in a video."""

from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cmt_dense.errors import UserError

Size = tuple[int, int]  # width, height

MAX_PIXELS = 2**28  # 16,384 squared, which is above a 200-megapixel photo
OVER_LIMIT = f"over the limit of {MAX_PIXELS:,} pixels. Cut it into tiles, or scale it down"
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# How to make each EXIF orientation upright: whether to transpose, then the axes to flip.
UPRIGHT = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


@dataclass(frozen=True)
class Encoded:
    """An image file's contents, in memory. It can be read as a path can."""

    name: str
    contents: bytes

    def __str__(self) -> str:
        return self.name

    def open(self, mode: str = "rb") -> BytesIO:
        return BytesIO(self.contents)


ImageFile = Path | Encoded


class Moment(NamedTuple):
    """When a frame is shown, in seconds."""

    start: float
    length: float
    skipped: int = 0  # of a live source: the frames since the last one, for which there was no time


class Header(NamedTuple):
    stored: Size
    orientation: int | None  # EXIF's, if it turns or mirrors the image
    bands: int = 3  # alpha counts only in a TIFF, where it is often a measurement
    is_deep: bool = False  # its values are not 8 unsigned bits
    alpha: int | None = None  # the index of the band that is tagged as alpha
    pages: int = 1

    @property
    def displayed(self) -> Size:
        is_transposed = self.orientation is not None and UPRIGHT[self.orientation][0]
        return (self.stored[1], self.stored[0]) if is_transposed else self.stored

    @property
    def most_bands(self) -> int:
        """The most bands that can be read, counting alpha, or the pages of a grey stack."""
        if self.bands == 1 and self.pages > 1:
            return self.pages
        return self.bands + (self.alpha == self.bands)

    def gives_extra_bands(self, wanted: int) -> bool:
        """Whether alpha, or the pages, must be read as bands to give `wanted` bands."""
        return wanted == self.most_bands > self.bands

    def was_labelled_as_stored(self, labelled: Size | None) -> bool:
        """Whether the labels' size shows that their tool ignored the EXIF rotation."""
        return labelled == self.stored != self.displayed

    def upright(self, pixels: np.ndarray, labelled: Size | None) -> np.ndarray:
        if self.orientation is None or self.was_labelled_as_stored(labelled):
            return pixels
        is_transposed, flips = UPRIGHT[self.orientation]
        return np.flip(pixels.swapaxes(0, 1) if is_transposed else pixels, flips)


def is_tiff(path: ImageFile) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) in _TIFF_SIGNATURES
    return False


def require_within_limit(path: ImageFile, size: Size) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise UserError(f"{path}: is {size[0]} by {size[1]}, {OVER_LIMIT}")
