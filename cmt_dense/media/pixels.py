"""Converts a file's values to the 8-bit bands that a model sees, and measures their ranges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from cmt_dense.errors import UserError

Range = tuple[float, float]  # the values that become 0 and 255

_BIT_DEPTHS = (8, 10, 12, 14, 16)
_ROWS = 1024  # scaled at a time, since an image may be huge

_SAMPLED_PIXELS = 2**20
_STRAY_SHARE = 1e-4  # of the pixels at each end, which may be hot or dead ones
_SMALL_SHARE = 0.02
_NO_DATA = (-9999, -32767, -32768)  # values that mark a gap in a raster, as do NaN and huge ones
_VAST = 1e30
_NEARLY_ALL = 0.95


@dataclass(frozen=True)
class PixelRule:
    """Which bands a model reads, and how their values are scaled to 8 bits. A run stores its rule.

    The plain rule reads grey or RGB, and scales a 16-bit image by the depth that its values need.
    """

    bands: tuple[int, ...] = ()  # indices into the file's bands. Empty means its grey or its RGB
    count: int = 0  # the number of bands in a training image; 0 accepts any number
    ranges: tuple[Range, ...] = ()  # one for all bands, or one for each. 8 bits need none

    @property
    def channels(self) -> int:
        """The number of channels that the model takes. A single band is repeated as grey RGB."""
        return len(self.bands) if len(self.bands) > 1 else 3

    @property
    def file_bands(self) -> int:
        return self.count or (max(self.bands) + 1 if self.bands else 3)

    def picked(self, count: int) -> list[int]:
        """Returns the band that each channel comes from, in a file of `count` bands."""
        bands = list(self.bands) or ([0] if count < 3 else [0, 1, 2])
        return bands * (self.channels // len(bands))

    def fault(self, count: int) -> str | None:
        """Returns why an image of `count` bands cannot be read, or None if it can."""
        if not self.bands:
            needed = "grey or RGB"
            fits = count <= 4
        elif self.count:
            needed = f"images of {self.count}"
            fits = count == self.count
        else:
            needed = f"band {max(self.bands) + 1}"
            fits = count > max(self.bands)
        if fits:
            return None
        can_pick = count >= (len(self.bands) or 3) and (self.count or not self.bands)
        remedy = ". Say which to use with --bands" if can_pick else ""
        plural = "s" if count > 1 else ""
        return f"has {count} band{plural}, and the model takes {needed}{remedy}"

    def apply(self, pixels: np.ndarray, source: object) -> np.ndarray:
        """Converts [height, width, the file's bands] to [height, width, channels], in 8 bits."""
        if fault := self.fault(pixels.shape[2]):
            raise UserError(f"{source}: {fault}")
        if (picked := self.picked(pixels.shape[2])) != list(range(pixels.shape[2])):
            pixels = pixels.take(picked, axis=2)
        if pixels.dtype == np.uint8:
            return np.ascontiguousarray(pixels)
        if self.ranges:
            return scaled(pixels, self.ranges)
        if pixels.dtype.kind != "u" or pixels.itemsize != 2:
            raise UserError(
                f"{source}: holds {pixels.dtype}, not uint8 or uint16, and the model has no "
                "intensity range for that, since it was trained on 8-bit images"
            )
        needed = int(pixels.max()).bit_length()
        depth = next(bits for bits in _BIT_DEPTHS if bits >= needed)
        return np.ascontiguousarray(pixels >> (depth - 8), np.uint8)

    def restored(self, image: np.ndarray) -> np.ndarray:
        """Returns file values that `apply` turns into `image`: floats with ranges, else bytes."""
        if self == PLAIN:
            return image
        if self.ranges:
            low, gain = low_and_gain(self.ranges)
            image = image.astype(np.float32) / gain + low
        whole = np.zeros((*image.shape[:2], self.file_bands), image.dtype)
        whole[..., self.picked(self.file_bands)] = image
        return whole

    def picking(self, numbers: Sequence[int]) -> Self:
        """Returns a rule that reads the bands `numbers`, from 1, for files in another order."""
        if len(numbers) != self.channels and (len(numbers), self.channels) != (1, 3):
            raise UserError(f"--bands: names {len(numbers)}, and the model takes {self.channels}")
        return replace(self, bands=tuple(number - 1 for number in numbers), count=0)

    def describe(self) -> str:
        numbers = ", ".join(str(band + 1) for band in self.bands)
        is_all = self.bands == tuple(range(self.count))
        which = f"All {self.count} bands" if is_all else f"Bands {numbers} of {self.count}"
        parts = [f"{which} are used"] if self.bands else []
        if self.ranges:
            spans = ", ".join(f"{low:g} to {high:g}" for low, high in self.ranges)
            of_each = " of each band" if len(self.ranges) > 1 else ""
            parts.append(f"The intensity range{of_each} is {spans}")
        return ". ".join(parts)

    def to_config(self) -> dict[str, Any] | None:
        values = {"bands": self.bands, "count": self.count, "ranges": self.ranges}
        return None if self == PLAIN else values

    @classmethod
    def from_config(cls, values: Mapping[str, Any] | None) -> Self:
        if not values:
            return cls()
        ranges = tuple((float(low), float(high)) for low, high in values.get("ranges", ()))
        return cls(tuple(map(int, values.get("bands", ()))), int(values.get("count", 0)), ranges)


PLAIN = PixelRule()


def low_and_gain(ranges: Sequence[Range]) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.array(ranges).T
    return low.astype(np.float32), (255 / np.where(high > low, high - low, 1)).astype(np.float32)


def scaled(pixels: np.ndarray, ranges: Sequence[Range]) -> np.ndarray:
    """Scales each range to 0 to 255. Values outside it are clipped, and NaN becomes 0."""
    (low, gain) = low_and_gain(ranges)
    image = np.empty(pixels.shape, np.uint8)
    with np.errstate(over="ignore", invalid="ignore"):
        for top in range(0, len(pixels), _ROWS):
            levels = (pixels[top : top + _ROWS].astype(np.float32) - low) * gain + 0.5
            image[top : top + _ROWS] = np.fmin(np.fmax(levels, 0), 255)
    return image


def as_picture(image: np.ndarray) -> np.ndarray:
    """Returns RGB for display: the first three channels, or two as magenta and green."""
    if image.shape[2] == 3:
        return image
    blue = 2 if image.shape[2] > 2 else 0
    return image.take([0, 1, blue], axis=2)


class Levels(NamedTuple):
    """Three ranges of an image, each as [lowest or highest, bands]. NaN means it has no data."""

    whole: np.ndarray  # without stray pixels
    varying: np.ndarray  # also without zeros or saturated pixels, if those lie far from the rest
    bulk: np.ndarray  # also without small things

    @classmethod
    def of(cls, pixels: np.ndarray, no_data: float | None = None) -> Self:
        step = max(1, round((pixels.shape[0] * pixels.shape[1] / _SAMPLED_PIXELS) ** 0.5))
        bands = [_ranges(pixels[::step, ::step, n], no_data) for n in range(pixels.shape[2])]
        return cls(*np.array(bands, float).transpose(1, 2, 0))


def is_transparency(band: np.ndarray) -> bool:
    """Whether a band that is tagged as alpha looks like it, and not like a measurement."""
    full = np.iinfo(band.dtype).max if band.dtype.kind in "ui" else 1
    opaque = np.count_nonzero(band == full) / band.size
    return bool(opaque > 0.5 and opaque + np.count_nonzero(band == 0) / band.size > _NEARLY_ALL)


def _ranges(band: np.ndarray, no_data: float | None) -> list[Range]:
    values = band.astype(np.float64)
    values[~(abs(values) < _VAST) | np.isin(values, _NO_DATA) | (values == no_data)] = np.nan
    if np.isnan(values).all():
        return [(np.nan, np.nan)] * 3
    whole = varying = low, high = _ends(values)
    for cut_low, cut_high in ((low, high), (-np.inf, high), (low, np.inf)):
        if cut_low not in (0, -np.inf) or not (cut_high == np.inf or _is_full_scale(cut_high)):
            continue
        rest = np.where((values > cut_low) & (values < cut_high), values, np.nan)
        start, end = (low, low) if np.isnan(rest).all() else _ends(rest)
        if 0 < end - start < min(start - cut_low, cut_high - end):
            values, varying = rest, (start, end)
            break
    first, last = np.nanquantile(values, (_SMALL_SHARE, 1 - _SMALL_SHARE))
    return [whole, varying, (first, last)]


def _is_full_scale(value: float) -> bool:
    return any(0.998 <= value / 2**bits <= 1 for bits in range(10, 17))


def _ends(values: np.ndarray) -> Range:
    known = values[~np.isnan(values)]
    low = np.quantile(known, _STRAY_SHARE, method="higher")
    high = np.quantile(known, 1 - _STRAY_SHARE, method="lower")
    # An extreme value that fills 2×2 pixels is a small object, and not an outlier.
    corners = [values[:-1, :-1], values[1:, :-1], values[:-1, 1:], values[1:, 1:]]
    brightest = np.fmax.reduce(np.minimum.reduce(corners), axis=None, initial=high)
    darkest = np.fmin.reduce(np.maximum.reduce(corners), axis=None, initial=low)
    return float(darkest), float(brightest)
