"""Measures a training split's bands and intensity range, and holds every image to the result."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from cmt_dense.data.checks.scans import Scan, scan_images
from cmt_dense.data.media.pixels import PLAIN, PixelRule, Range
from cmt_dense.data.media.tiff import MOST_BANDS
from cmt_dense.data.problems import Problem
from cmt_dense.errors import UserError

_SAMPLED = 32  # where the images are not to be checked
_ODD_IMAGES = 1  # percent, at each end
_FEWEST_LEVELS = 16  # a band that a shared range would leave fewer gets its own

_OTHER_BANDS = "Images with other bands than the model takes"
_OTHER_DEPTH = "8-bit images among deeper ones, which the intensity range does not apply to"
_OWN_DEPTH = "16-bit images for a model without an intensity range, each scaled by itself"
_STACKS = "Images of several pages, of which only the first is read"
_ALPHA = "Images whose alpha channel may be a measurement, which is not read"


def measure_pixels(
    files: Sequence[Path], numbers: Sequence[int] | None = None, thoroughly: bool = True
) -> PixelRule:
    """`numbers` are those of --bands, from 1."""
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
        bands, count = tuple(n - 1 for n in numbers), usual if max(numbers) <= usual else most
    elif usual > MOST_BANDS:
        raise UserError(f"{file}: has {usual} bands. Pick up to {MOST_BANDS} with --bands")
    else:
        is_clear = header.alpha is not None and not any(s.has_fourth_band for s in alike.values())
        bands, count = (() if is_clear or usual in (1, 3) else tuple(range(usual))), usual
    if not bands:  # grey and RGB may be mixed
        count = max(min(scan.header.bands, 3) for scan in scans.values())
    ranges = _ranges(PixelRule(bands, count), scans.values())
    return PixelRule(bands, count, ranges) if bands or ranges else PLAIN


def _ranges(rule: PixelRule, scans: Iterable[Scan]) -> tuple[Range, ...]:
    ends = []
    for scan in scans:
        count = _bands_read(rule, scan)
        if scan.levels is not None and not rule.fault(count):
            ends.append(np.array(scan.levels)[:, rule.picked(count)])
    if not ends:
        return ()
    own = []
    for lows, highs in np.transpose(ends, (2, 1, 0)):
        lows, highs = (each[~np.isnan(each)] for each in (lows, highs))
        low = np.percentile(lows, _ODD_IMAGES, method="nearest") if len(lows) else np.nan
        high = np.percentile(highs, 100 - _ODD_IMAGES, method="nearest") if len(highs) else np.nan
        own.append((float(low), float(high)))
    known = [each for each in own if not np.isnan(each[0])] or [(0.0, 1.0)]
    shared = min(low for low, _ in known), max(high for _, high in known)
    least = (shared[1] - shared[0]) * _FEWEST_LEVELS / 256
    ranges = [(low, high) if 0 < high - low < least else shared for low, high in own]
    return tuple(ranges) if len({*ranges}) > 1 else (ranges[0],)


def _bands_read(rule: PixelRule, scan: Scan) -> int:
    return rule.count if scan.header.gives_extra_bands(rule.count) else scan.header.bands


def pixel_problems(rule: PixelRule, files: Iterable[Path]) -> list[Problem]:
    problems = []
    for file, scan in scan_images(files)[0].items():
        header, count = scan.header, _bands_read(rule, scan)
        numbers = " ".join(str(n + 1) for n in range(min(header.most_bands, MOST_BANDS)))
        every = f"To read all as bands, pass --bands {numbers}"
        if fault := rule.fault(count):
            problems.append(Problem(_OTHER_BANDS, f"{file}: {fault}", fatal=True))
        elif header.is_deep != bool(rule.ranges):
            problems.append(Problem(_OWN_DEPTH if header.is_deep else _OTHER_DEPTH, str(file)))
        if header.pages > 1 and count == header.bands:
            can_join = header.bands < header.most_bands <= MOST_BANDS
            message = f"{file}: has {header.pages}{f'. {every}' * can_join}"
            problems.append(Problem(_STACKS, message))
        if scan.has_fourth_band and not rule.bands:
            problems.append(Problem(_ALPHA, f"{file}. {every}"))
    return problems
