"""Reads TIFF, in which instruments save any number of bands and pages, of any type."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from cmt_dense.errors import UserError
from cmt_dense.media.header import UPRIGHT, Header, ImageFile, require_within_limit

MOST_BANDS = 16
_PLAIN_KINDS = ("generic", "uniform", "shaped")  # a slide's later series are its label and so on
_PLAIN_COLOURS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


# tifffile logs every odd tag. It raises for the faults that matter.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class Tiff:
    """An open TIFF file. A page is one picture with all its bands, in one or more directories."""

    def __init__(self, file: tifffile.TiffFile, path: ImageFile) -> None:
        self._file = file
        self._path = path
        first, *others = file.series
        self._first = page = first.keyframe
        others = [s for s in others if first.kind in _PLAIN_KINDS and not s.keyframe.is_reduced]
        self._pages = [(s, row) for s in (first, *others) for row in _directories(s)]
        sizes = dict(zip(_axes(first), first.shape, strict=True))
        size = (sizes.get("X", 1), sizes.get("Y", 1))
        bands = sizes.get("S", 1) * sizes.get("C", 1)
        for each in (first, *others):
            require_within_limit(path, (each.keyframe.imagewidth, each.keyframe.imagelength))
        require_within_limit(path, size)
        # A palette in a microscope's file only says how to show its values.
        is_shown_so = page.photometric == PHOTOMETRIC.PALETTE and (bands > 1 or file.is_imagej)
        is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression in (6, 7, 33003)
        self._needs_pillow = not (page.photometric in _PLAIN_COLOURS or is_shown_so or is_jpeg)
        turn = page.tags.valueof("Orientation")
        has_alpha = bands in (2, 4) and any(extra in _ALPHAS for extra in page.extrasamples)
        self.header = Header(
            size,
            int(turn) if turn in UPRIGHT else None,
            bands,
            first.dtype not in (np.uint8, np.bool_),
            bands - 1 if has_alpha else None,
            len(self._pages),
        )
        if self._needs_pillow:  # Pillow applies the orientation itself
            self.header = Header(self.header.displayed, None, pages=len(self._pages))

    @property
    def no_data(self) -> float | None:
        return float(self._first.nodata) if "GDAL_NODATA" in self._first.tags else None

    def read(self, number: int = 0) -> np.ndarray:
        """Returns a page as [height, width, bands], as it is stored."""
        if self._needs_pillow:  # CMYK, Lab or a palette
            with self._path.open("rb") as stream, Image.open(stream) as file:
                file.seek(number)
                return np.array(file.convert("RGB"))
        series, directories = self._pages[number]
        page = series.keyframe
        if len(directories) == len(series.pages):
            pixels = series.asarray()
            axes = _axes(series)
        else:
            pixels = self._file.asarray(key=directories.tolist(), series=series)
            pixels = pixels.reshape(-1, *page.shape)
            axes = "C" + page.axes
        pixels = np.moveaxis(pixels, [axes.index("Y"), axes.index("X")], [0, 1])
        pixels = pixels.reshape(*pixels.shape[:2], -1)
        if pixels.dtype.kind not in "buif":
            raise ValueError(f"its values are {pixels.dtype}")
        if isinstance(page.bitspersample, int) and page.bitspersample < 8:
            pixels = pixels.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
        is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE and pixels.dtype.kind == "u"
        return ~pixels if is_inverted else pixels


@contextmanager
def opened_tiff(path: ImageFile, what: str = "image") -> Iterator[Tiff]:
    try:
        with tifffile.TiffFile(path if isinstance(path, Path) else path.open()) as file:
            yield Tiff(file, path)
    except UserError:
        raise
    except MemoryError:
        raise UserError(f"{path}: too large for the memory that is free") from None
    except Exception as error:  # each of its codecs has an error of its own
        if not find_spec("imagecodecs") and "imagecodecs" in str(error):  # as in the small install
            raise UserError(f"{path}: its compression needs `pip install imagecodecs`") from error
        raise UserError(f"{path}: not a readable {what} ({error})") from error


def _axes(series: Any) -> str:
    """Returns a series' axes, corrected for a file that has one page per row of pixels.

    tifffile writes such a file when it is given [height, width, bands] and no hint.
    """
    is_by_row = series.axes == "QYX" and series.shape[2] <= MOST_BANDS < series.shape[0]
    return "YXC" if is_by_row else series.axes


def _directories(series: Any) -> np.ndarray:
    """Returns, for each page, the indices of the TIFF directories that hold its bands."""
    axes = _axes(series)
    if axes == "YXC":
        return np.arange(len(series.pages))[None]
    shape = series.shape[: max(0, len(axes) - series.keyframe.ndim)]
    numbers = np.arange(math.prod(shape)).reshape(shape)
    if "C" not in axes[: len(shape)]:
        return numbers.reshape(-1, 1)
    return np.moveaxis(numbers, axes.index("C"), -1).reshape(-1, shape[axes.index("C")])
