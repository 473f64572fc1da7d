"""Reads image files. Checks, training, evaluation and pictures all read them here."""

import json
from base64 import b64decode
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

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
    ImageFile,
    Size,
    is_tiff,
    require_within_limit,
)
from cmt_dense.media.pixels import PLAIN, PixelRule

# What bytes may hold. Pillow also knows formats for which it would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "AVIF", "HEIF")
_STRIP_PIXELS = 2**16

pi_heif.register_heif_opener()


def embedded_image(path: Path) -> bytes | None:
    """Returns the bytes of the image inside a labelme file, or None if `path` is not JSON."""
    if path.suffix.lower() != ".json":
        return None
    return b64decode(json.loads(path.read_bytes())["imageData"])


@contextmanager
def opened(path: ImageFile, what: str = "image") -> Iterator[Image.Image]:
    """Opens an image in Pillow without decoding it. An error in the block is blamed on the file."""
    try:
        is_plain_file = isinstance(path, Path) and path.suffix.lower() != ".json"
        source: Any = path if is_plain_file else _stream(path)
        formats = None if isinstance(path, Path) else _FORMATS
        # Above our own limit, so that Pillow does not warn of what we then refuse.
        with allowing_pixels(4 * MAX_PIXELS), Image.open(source, formats=formats) as file:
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
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, KeyError, TypeError) as error:
        raise UserError(f"{path}: not a readable {what} ({error})") from error


def header_of(file: Any) -> Header:
    # On a PNG with no EXIF, getexif() would decode the whole image.
    turn = file.getexif().get(ExifTags.Base.Orientation) if "exif" in file.info else None
    bands = 1 if Image.getmodebase(file.mode) == "L" else 3
    is_deep = file.mode.startswith(("I", "F")) or any(";16B" in str(t[3]) for t in file.tile)
    alpha = bands if file.mode in ("LA", "RGBA") else None
    return Header(file.size, turn if turn in UPRIGHT else None, bands, is_deep, alpha)


def read_header(path: ImageFile) -> Header:
    if is_tiff(path):
        with opened_tiff(path) as tiff:
            return tiff.header
    with opened(path) as file:
        return header_of(file)


def read_pages(
    path: ImageFile, labelled: Size | None = None, bands: int = 0
) -> Iterator[np.ndarray]:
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


def opened_tiff(path: ImageFile, what: str = "image") -> AbstractContextManager[Any]:
    from cmt_dense.media import tiff  # slow to import, and most images need none of it

    return tiff.opened_tiff(path, what)


def _decoded(path: ImageFile, file: Image.Image, all_bands: bool, header: Header) -> np.ndarray:
    bands = header.bands + (all_bands and header.alpha is not None)
    if header.is_deep and file.format == "PNG" and header.bands == 3:
        return _deep_png(path, bands)
    is_kept = header.is_deep or bands > header.bands
    mode = file.mode if is_kept else "L" if bands == 1 else "RGB"
    width, height = file.size
    # In strips: Pillow copies what it hands over twice, and large copies cost page faults.
    step = max(1, _STRIP_PIXELS // width)
    pixels = None
    for top in range(0, height, step):
        strip = file.crop((0, top, width, min(top + step, height))) if height > step else file
        rows = np.atleast_3d(np.asarray(strip if strip.mode == mode else strip.convert(mode)))
        pixels = np.empty((height, width, bands), rows.dtype) if pixels is None else pixels
        pixels[top : top + step] = rows[..., :bands]
    assert pixels is not None
    return pixels


def _deep_png(path: ImageFile, bands: int) -> np.ndarray:
    """Decodes 16-bit colour with FFmpeg, since Pillow would keep only the high byte."""
    import av

    with _stream(path) as stream:
        try:
            (frame,) = av.CodecContext.create("png", "r").decode(av.Packet(stream.read()))
        except av.FFmpegError:
            raise OSError("damaged or truncated") from None
    stored = len(frame.format.components)
    rows = np.frombuffer(bytes(frame.planes[0]), ">u2").reshape(frame.height, -1)
    pixels = rows[:, : frame.width * stored].reshape(frame.height, frame.width, stored)
    order = [0, 0, 0, 1] if stored == 2 else [0, 1, 2, 3]  # grey with alpha reads as RGBA
    return pixels.take(order[:bands], axis=2).astype(np.uint16)


def _stream(path: ImageFile) -> BinaryIO:
    held = embedded_image(path) if isinstance(path, Path) else None
    return path.open("rb") if held is None else BytesIO(held)
