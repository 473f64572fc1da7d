"""Reads image files. Checks, training, evaluation and pictures all read them here."""

import json
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pi_heif
from PIL import ExifTags, Image

from cmt_dense.compat.pillow_limit import allowing_pixels
from cmt_dense.errors import UserError
from cmt_dense.media.header import (
    MAX_PIXELS,
    OVER_LIMIT,
    UPRIGHT,
    Header,
    Size,
    require_within_limit,
)
from cmt_dense.media.pixels import PLAIN, PixelRule
from cmt_dense.media.tiff import is_tiff, opened_tiff

# Pillow would keep only the high byte of 16-bit colour, and is slower.
_BY_OPENCV = ("JPEG", "MPO", "PNG", "BMP", "WEBP")
_TO_RGB = {3: cv2.COLOR_BGR2RGB, 4: cv2.COLOR_BGRA2RGBA}


pi_heif.register_heif_opener()


def embedded_image(path: Path) -> bytes | None:
    """Returns the bytes of the image inside a labelme file, or None if `path` is not JSON."""
    if path.suffix.lower() != ".json":
        return None
    return b64decode(json.loads(path.read_bytes())["imageData"])


@contextmanager
def opened(path: Path, what: str = "image") -> Iterator[Image.Image]:
    """Opens an image in Pillow without decoding it. An error in the block is blamed on the file."""
    try:
        source = path if (held := embedded_image(path)) is None else BytesIO(held)
        # Above our own limit, so that Pillow does not warn of what we then refuse.
        with allowing_pixels(4 * MAX_PIXELS), Image.open(source) as file:
            require_within_limit(path, file.size)
            yield file
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(f"{path}: is {OVER_LIMIT}") from None
    except MemoryError:
        raise UserError(f"{path}: too large for the memory that is free") from None
    except Image.UnidentifiedImageError as error:
        raise UserError(
            f"{path}: not a readable {what} (damaged, or of an unknown kind)"
        ) from error
    except (
        *(OSError, ValueError, SyntaxError, EOFError, RuntimeError, KeyError, TypeError),
        cv2.error,
    ) as error:
        raise UserError(f"{path}: not a readable {what} ({error})") from error


def header_of(file: Any) -> Header:
    # On a PNG with no EXIF, getexif() would decode the whole image.
    turn = file.getexif().get(ExifTags.Base.Orientation) if "exif" in file.info else None
    bands = 1 if Image.getmodebase(file.mode) == "L" else 3
    is_deep = file.mode.startswith(("I", "F")) or any(";16B" in str(t[3]) for t in file.tile)
    alpha = bands if file.mode in ("LA", "RGBA") else None
    return Header(file.size, turn if turn in UPRIGHT else None, bands, is_deep, alpha)


def read_header(path: Path) -> Header:
    if is_tiff(path):
        with opened_tiff(path) as tiff:
            return tiff.header
    with opened(path) as file:
        return header_of(file)


def read_pages(path: Path, labelled: Size | None = None, bands: int = 0) -> Iterator[np.ndarray]:
    """Yields each page as [height, width, bands], with the file's own values.

    EXIF rotation is applied, unless the size that the image was `labelled` at shows that the
    labelling tool ignored it. If `bands` is the header's `most_bands`, alpha or pages become bands.
    """
    if not is_tiff(path):
        with opened(path) as file:
            header = header_of(file)
            pixels = _decoded(path, file, header.most_bands == bands, header)
        yield header.upright(pixels, labelled)
        return
    with opened_tiff(path) as tiff:
        pages = (tiff.header.upright(tiff.read(n), labelled) for n in range(tiff.header.pages))
        if tiff.header.gives_extra_bands(bands):
            yield np.concatenate(list(pages), axis=2)
        else:
            yield from pages


def read_image(path: Path, labelled: Size | None = None, rule: PixelRule = PLAIN) -> np.ndarray:
    """Returns an image's first page in 8 bits, as RGB or as the bands of `rule`."""
    return rule.apply(next(read_pages(path, labelled, rule.count)), path)


def _decoded(path: Path, file: Image.Image, all_bands: bool, header: Header) -> np.ndarray:
    if all_bands and header.alpha is not None and not header.is_deep:
        return np.array(file)
    if file.format not in _BY_OPENCV:
        return np.atleast_3d(np.array(file if header.is_deep else file.convert("RGB")))[
            ..., : header.bands
        ]
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    flags |= cv2.IMREAD_COLOR if header.bands == 3 else cv2.IMREAD_GRAYSCALE
    contents = np.frombuffer(embedded_image(path) or path.read_bytes(), np.uint8)
    with_alpha = all_bands and header.alpha is not None
    pixels = cv2.imdecode(contents, cv2.IMREAD_UNCHANGED if with_alpha else flags)
    if pixels is None:
        raise OSError("damaged or truncated")
    if pixels.ndim == 2:
        return pixels[..., None]
    return cv2.cvtColor(pixels, _TO_RGB[pixels.shape[2]], dst=pixels)  # in place: it may be huge
