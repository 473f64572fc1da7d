"""Decodes every image of a data set once, and keeps the little that the checks need."""

from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import cv2
import numpy as np

from cmt_dense.data.media.header import Header
from cmt_dense.data.media.images import opened, read_header, read_pages
from cmt_dense.data.media.levels import Levels, is_transparency
from cmt_dense.data.media.pixels import scaled
from cmt_dense.data.media.tiff import MOST_BANDS, is_tiff, opened_tiff
from cmt_dense.data.once import once
from cmt_dense.data.problems import Problem
from cmt_dense.data.threads import each
from cmt_dense.errors import UserError

THUMBNAIL = 16
_LARGE_PIXELS = 2**25
_one_large_image = Lock()


class Scan(NamedTuple):
    header: Header
    thumbnail: np.ndarray
    levels: Levels | None = None  # of an image that is deeper than 8 bits
    has_fourth_band: bool = False  # its alpha looks like a measurement


def scan_images(files: Iterable[Path]) -> tuple[dict[Path, Scan], list[Problem]]:
    files = list(dict.fromkeys(files))
    done: dict[Path, Scan | UserError] = once(Scan, dict)
    done.update(each(_scan, [file for file in files if file not in done], "Checking images"))
    scans, problems = {}, []
    for file in files:
        if isinstance(scan := done[file], UserError):
            problems.append(Problem("Unreadable images", str(scan), fatal=True))
        else:
            scans[file] = scan
    return scans, problems


def thumbnails_of(files: Iterable[Path]) -> tuple[list[Path], np.ndarray]:
    """Those that can be read, and a thumbnail of each."""
    scans = scan_images(files)[0]
    stacked = np.array([scan.thumbnail for scan in scans.values()], np.uint8)
    return list(scans), stacked.reshape(-1, THUMBNAIL, THUMBNAIL)


def _scan(path: Path) -> Scan:
    header = read_header(path)
    with _one_large_image if np.prod(header.stored) > _LARGE_PIXELS else nullcontext():
        if (grey := _quickly(path)) is not None:
            return Scan(header, _thumbnail(grey))
        bands = header.most_bands if header.most_bands <= MOST_BANDS else 0
        pixels = next(read_pages(path, header.stored, bands))
        levels = Levels.of(pixels, _no_data(path)) if header.is_deep else None
        is_measured = header.alpha is not None and not is_transparency(pixels[..., header.alpha])
        shown = pixels[..., : 3 if header.bands >= 3 else 1]
        if levels is not None:
            lows, highs = (np.nan_to_num(ends[: shown.shape[2]]) for ends in levels)
            shown = scaled(shown, [(lows.min(), highs.max())])
        grey = cv2.cvtColor(shown, cv2.COLOR_RGB2GRAY) if shown.shape[2] == 3 else shown[..., 0]
        return Scan(header, _thumbnail(grey), levels, is_measured)


def _quickly(path: Path) -> np.ndarray | None:
    """A JPEG can be read to its end, and decoded at a fraction of its size."""
    if is_tiff(path):
        return None
    with opened(path) as file:
        if file.format != "JPEG":
            return None
        file.draft("L", (4 * THUMBNAIL, 4 * THUMBNAIL))
        return np.asarray(file.convert("L"))


def _no_data(path: Path) -> float | None:
    if not is_tiff(path):
        return None
    with opened_tiff(path) as tiff:
        return tiff.no_data


def _thumbnail(grey: np.ndarray) -> np.ndarray:
    return cv2.resize(grey, (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA)
