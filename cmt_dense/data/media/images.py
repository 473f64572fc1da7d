"""Reads an image as 8-bit RGB. Checks, training, evaluation and pictures all read it here."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from cmt_dense.compat.pillow_limit import allowing_pixels
from cmt_dense.errors import UserError

Size = tuple[int, int]  # width, height

MAX_PIXELS = 2**28  # 16,384 squared, which is above a 200-megapixel photo
_BIT_DEPTHS = (8, 10, 12, 14, 16)
# What shows each EXIF orientation upright: a transpose, then the axes to flip.
_UPRIGHT = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


class Header(NamedTuple):
    stored: Size
    orientation: int | None  # EXIF's, if it turns or mirrors the image

    @property
    def displayed(self) -> Size:
        is_transposed = self.orientation is not None and _UPRIGHT[self.orientation][0]
        return (self.stored[1], self.stored[0]) if is_transposed else self.stored

    def was_labelled_as_stored(self, labelled: Size | None) -> bool:
        """Whether the labels' size shows that their tool ignored the EXIF rotation."""
        return labelled == self.stored != self.displayed


@contextmanager
def opened(path: Path, what: str = "image") -> Iterator[Image.Image]:
    """The file in Pillow, not yet decoded. A fault inside the block is blamed on the file."""
    limit = f"over the limit of {MAX_PIXELS:,} pixels. Cut it into tiles, or scale it down"
    try:
        # Above our own limit, so that Pillow does not warn of what we then refuse.
        with allowing_pixels(4 * MAX_PIXELS), Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise UserError(f"{path}: is {file.width} by {file.height}, {limit}")
            yield file
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(f"{path}: is {limit}") from None
    except MemoryError:
        raise UserError(f"{path}: too large for the memory that is free") from None
    except (OSError, ValueError, SyntaxError, cv2.error) as error:
        raise UserError(f"{path}: not a readable {what} ({error})") from error


def header_of(file: Image.Image) -> Header:
    # Asking a PNG with no EXIF would decode it all. Both decoders turn a TIFF by themselves.
    has_exif = "exif" in file.info and file.format != "TIFF"
    orientation = file.getexif().get(ExifTags.Base.Orientation) if has_exif else None
    return Header(file.size, orientation if orientation in _UPRIGHT else None)


def read_header(path: Path) -> Header:
    with opened(path) as file:
        return header_of(file)


def read_image(path: Path, labelled: Size | None = None) -> np.ndarray:
    """[height, width, RGB], as displayed, unless the size it was `labelled` at says otherwise."""
    with opened(path) as file:
        header = header_of(file)
        # Pillow would keep only the high byte of 16-bit colour.
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        pixels = cv2.imdecode(np.fromfile(path, np.uint8), flags)
        if pixels is None and file.mode not in ("F", "I"):
            raise OSError("damaged or truncated")
        if pixels is None or pixels.dtype not in (np.uint8, np.uint16):
            raise OSError("its values are signed or fractional; save it with 8 or 16 unsigned bits")
        pixels = to_eight_bits(pixels)
        cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels)  # in place, since it may be huge
    if header.orientation is not None and not header.was_labelled_as_stored(labelled):
        is_transposed, flips = _UPRIGHT[header.orientation]
        pixels = np.flip(pixels.swapaxes(0, 1) if is_transposed else pixels, flips)
    return np.ascontiguousarray(pixels)


def to_eight_bits(pixels: np.ndarray) -> np.ndarray:
    """Takes a 16-bit image to be of the least depth that holds its brightest value."""
    if pixels.dtype == np.uint8:
        return pixels
    needed = int(pixels.max()).bit_length()
    depth = next(bits for bits in _BIT_DEPTHS if bits >= needed)
    return (pixels >> (depth - 8)).astype(np.uint8)
