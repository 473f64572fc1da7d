"""Decodes every image of a data set once, and measures its bands and intensity range."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import cv2
import numpy as np

from cmt_dense.data.cache import once
from cmt_dense.data.files import each
from cmt_dense.data.problems import Problem
from cmt_dense.errors import UserError
from cmt_dense.media.header import Header, is_tiff
from cmt_dense.media.images import opened, read_header, read_pages
from cmt_dense.media.pixels import PLAIN, Levels, PixelRule, Range, is_transparency, scaled
from cmt_dense.media.tiff import MOST_BANDS, opened_tiff

THUMBNAIL = 16
_LARGE_PIXELS = 2**25
_one_large_image = Lock()

_SAMPLED = 32  # about how many images are measured when `thoroughly` is off
_ODD_IMAGES = 1  # the percentage of images, at each end, that the intensity range may clip
_HEADROOM = 1.5  # how far the range may go past the usual values at each end, in spans of those
_FEWEST_LEVELS = 16  # a band gets its own range if the shared one would leave it fewer levels

_OTHER_BANDS = "Images with other bands than the model takes"
_OTHER_DEPTH = "8-bit images among deeper ones, which the intensity range does not apply to"
_OWN_DEPTH = "16-bit images for a model without an intensity range, each scaled by itself"
_STACKS = "Images of several pages, of which only the first is read"
_ALPHA = "Images whose alpha channel may be a measurement, which is not read"


class Scan(NamedTuple):
    header: Header
    thumbnail: np.ndarray
    levels: Levels | None = None  # only for an image that is deeper than 8 bits
    has_fourth_band: bool = False  # its alpha looks like a measurement


def scan_images(files: Iterable[Path]) -> tuple[dict[Path, Scan], list[Problem]]:
    files = list(dict.fromkeys(files))
    done: dict[Path, Scan | UserError] = once(Scan, dict)
    done.update(each(_scan, [file for file in files if file not in done], "Checking images"))
    scans = {}
    problems = []
    for file in files:
        if isinstance(scan := done[file], UserError):
            problems.append(Problem("Unreadable images", str(scan), fatal=True))
        else:
            scans[file] = scan
    return scans, problems


def thumbnails_of(files: Iterable[Path]) -> tuple[list[Path], np.ndarray]:
    """Returns the files that can be read, and a thumbnail of each."""
    scans = scan_images(files)[0]
    stacked = np.array([scan.thumbnail for scan in scans.values()], np.uint8)
    return list(scans), stacked.reshape(-1, THUMBNAIL, THUMBNAIL)


def _scan(path: Path) -> Scan:
    header = read_header(path)
    with _one_large_image if np.prod(header.stored) > _LARGE_PIXELS else nullcontext():
        if (grey := _small_grey_jpeg(path)) is not None:
            return Scan(header, _thumbnail(grey))
        bands = header.most_bands if header.most_bands <= MOST_BANDS else 0
        pixels = next(read_pages(path, header.stored, bands))
        levels = Levels.of(pixels, _no_data(path)) if header.is_deep else None
        is_measured = header.alpha is not None and not is_transparency(pixels[..., header.alpha])
        shown = pixels[..., : 3 if header.bands >= 3 else 1]
        if levels is not None:
            lows, highs = (np.nan_to_num(ends[: shown.shape[2]]) for ends in levels.varying)
            shown = scaled(shown, [(lows.min(), highs.max())])
        grey = cv2.cvtColor(shown, cv2.COLOR_RGB2GRAY) if shown.shape[2] == 3 else shown[..., 0]
        return Scan(header, _thumbnail(grey), levels, is_measured)


def _small_grey_jpeg(path: Path) -> np.ndarray | None:
    """Decodes a whole JPEG quickly, in grey and at reduced size. Returns None for other formats."""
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


def measure_pixels(
    files: Sequence[Path], numbers: Sequence[int] | None = None, thoroughly: bool = True
) -> PixelRule:
    """Returns the bands to read and their intensity ranges. `numbers` is --bands, from 1."""
    spread = files if thoroughly else files[:: len(files) // _SAMPLED + 1]
    scans = scan_images(spread)[0]
    if not scans:
        return PLAIN
    usual = Counter(scan.header.bands for scan in scans.values()).most_common(1)[0][0]
    alike = {file: scan for file, scan in scans.items() if scan.header.bands == usual}
    file, header = next((file, scan.header) for file, scan in alike.items())
    if numbers:
        most = max(scan.header.most_bands for scan in alike.values())
        if max(numbers) > most or len(numbers) > MOST_BANDS:
            raise UserError(f"--bands: {file} has {most}, and a model takes up to {MOST_BANDS}")
        bands = tuple(n - 1 for n in numbers)
        count = usual if max(numbers) <= usual else most
    elif usual > MOST_BANDS:
        raise UserError(f"{file}: has {usual} bands. Pick up to {MOST_BANDS} with --bands")
    else:
        is_clear = header.alpha is not None and not any(s.has_fourth_band for s in alike.values())
        bands = () if is_clear or usual in (1, 3) else tuple(range(usual))
        count = usual
    if not bands:  # grey and RGB may be mixed
        count = max(min(scan.header.bands, 3) for scan in scans.values())
    ranges = _ranges(PixelRule(bands, count), scans.values())
    return PixelRule(bands, count, ranges) if bands or ranges else PLAIN


def _ranges(rule: PixelRule, scans: Iterable[Scan]) -> tuple[Range, ...]:
    ends = []
    for scan in scans:
        count = _bands_read(rule, scan)
        if scan.levels is not None and not rule.fault(count):
            ends.append(np.array(scan.levels)[..., rule.picked(count)])
    if not ends:
        return ()
    own = [_range_of(band) for band in np.moveaxis(np.array(ends), -1, 0)]
    known = [each for each in own if not np.isnan(each[0])] or [(0.0, 1.0)]
    shared = min(low for low, _ in known), max(high for _, high in known)
    least = (shared[1] - shared[0]) * _FEWEST_LEVELS / 256
    ranges = [(low, high) if 0 < high - low < least else shared for low, high in own]
    return tuple(ranges) if len({*ranges}) > 1 else (ranges[0],)


def _range_of(levels: np.ndarray) -> Range:
    """Returns one band's range, from each image's `Levels`.

    It holds what is usual in the images, and reaches towards their extremes only so far. A glare
    in one image is then clipped, and does not squeeze all the others into one grey.
    """
    levels = levels[~np.isnan(levels).any(axis=(1, 2))]
    if not len(levels):
        return np.nan, np.nan
    whole, varying, bulk = np.moveaxis(levels, 1, 0) * (-1, 1)  # so that higher is further out
    reach, usual = (
        np.percentile(each, 100 - _ODD_IMAGES, axis=0, method="nearest") for each in (whole, bulk)
    )
    usual = np.maximum(usual, np.median(varying, axis=0))
    low, high = np.minimum(reach, usual + _HEADROOM * usual.sum()) if usual.sum() else reach
    return float(-low), float(high)


def _bands_read(rule: PixelRule, scan: Scan) -> int:
    return rule.count if scan.header.gives_extra_bands(rule.count) else scan.header.bands


def pixel_problems(rule: PixelRule, files: Iterable[Path]) -> list[Problem]:
    problems = []
    for file, scan in scan_images(files)[0].items():
        header = scan.header
        count = _bands_read(rule, scan)
        numbers = " ".join(str(n + 1) for n in range(min(header.most_bands, MOST_BANDS)))
        every = f"To read all as bands, pass --bands {numbers}"
        if fault := rule.fault(count):
            problems.append(Problem(_OTHER_BANDS, f"{file}: {fault}", fatal=True))
        elif header.is_deep != bool(rule.ranges):
            problems.append(Problem(_OWN_DEPTH if header.is_deep else _OTHER_DEPTH, str(file)))
        if header.pages > 1 and count == header.bands:
            can_join = header.bands < header.most_bands <= MOST_BANDS
            hint = f". {every}" if can_join else ""
            message = f"{file}: has {header.pages}{hint}"
            problems.append(Problem(_STACKS, message))
        if scan.has_fourth_band and not rule.bands:
            problems.append(Problem(_ALPHA, f"{file}. {every}"))
    return problems
