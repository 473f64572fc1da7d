"""How a file's values become the 8-bit bands that a model sees. A run stores its rule."""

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
_NO_DATA = (-9999, -32767, -32768)  # as rasters mark a gap, besides vast numbers and NaN
_VAST = 1e30
_NEARLY_ALL = 0.95


@dataclass(frozen=True)
class PixelRule:
    """The plain rule reads grey or RGB, and scales a 16-bit image by its own depth."""

    bands: tuple[int, ...] = ()  # of the file, from 0. Without any, its grey or its RGB
    count: int = 0  # the bands of a training image; 0 takes any number
    ranges: tuple[Range, ...] = ()  # one for all bands, or one for each. 8 bits need none

    @property
    def channels(self) -> int:
        """That the model takes. One band is repeated, so that it is a grey RGB image."""
        return len(self.bands) if len(self.bands) > 1 else 3

    @property
    def file_bands(self) -> int:
        return self.count or (max(self.bands) + 1 if self.bands else 3)

    def picked(self, count: int) -> list[int]:
        """For each channel, its band in a file that has `count`."""
        bands = list(self.bands) or ([0] if count < 3 else [0, 1, 2])
        return bands * (self.channels // len(bands))

    def fault(self, count: int) -> str | None:
        """Why an image of so many bands cannot be read."""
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
        return f"has {count} band{'s' * (count > 1)}, and the model takes {needed}{remedy}"

    def apply(self, pixels: np.ndarray, source: object) -> np.ndarray:
        """From [height, width, the file's bands] to [height, width, channels]."""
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
        """File values that `apply` turns into `image`: bytes, or floats if there is a range."""
        if self == PLAIN:
            return image
        if self.ranges:
            low, gain = low_and_gain(self.ranges)
            image = image.astype(np.float32) / gain + low
        whole = np.zeros((*image.shape[:2], self.file_bands), image.dtype)
        whole[..., self.picked(self.file_bands)] = image
        return whole

    def picking(self, numbers: Sequence[int]) -> Self:
        """For files whose bands lie otherwise than in training. `numbers` count from 1."""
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
            parts.append(
                f"The intensity range{' of each band' * (len(self.ranges) > 1)} is {spans}"
            )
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
    """What lies outside its range is clipped, and NaN becomes 0."""
    (low, gain) = low_and_gain(ranges)
    image = np.empty(pixels.shape, np.uint8)
    with np.errstate(over="ignore", invalid="ignore"):
        for top in range(0, len(pixels), _ROWS):
            levels = (pixels[top : top + _ROWS].astype(np.float32) - low) * gain + 0.5
            image[top : top + _ROWS] = np.fmin(np.fmax(levels, 0), 255)
    return image


def as_picture(image: np.ndarray) -> np.ndarray:
    """RGB, to be looked at: the first three channels, or two as magenta and green."""
    return image if image.shape[2] == 3 else image.take([0, 1, 2 * (image.shape[2] > 2)], axis=2)


class Levels(NamedTuple):
    """Of each band; NaN for one that holds no data."""

    lows: np.ndarray
    highs: np.ndarray

    @classmethod
    def of(cls, pixels: np.ndarray, no_data: float | None = None) -> Self:
        step = max(1, round((pixels.shape[0] * pixels.shape[1] / _SAMPLED_PIXELS) ** 0.5))
        ends = [_ends(pixels[::step, ::step, n], no_data) for n in range(pixels.shape[2])]
        return cls(*np.array(ends, float).T)


def is_transparency(band: np.ndarray) -> bool:
    """Whether a band that is tagged as alpha looks like it, and not like a measurement."""
    full = np.iinfo(band.dtype).max if band.dtype.kind in "ui" else 1
    opaque = np.count_nonzero(band == full) / band.size
    return bool(opaque > 0.5 and opaque + np.count_nonzero(band == 0) / band.size > _NEARLY_ALL)


def _ends(band: np.ndarray, no_data: float | None) -> tuple[float, float]:
    values = band.astype(np.float64)
    values[~(abs(values) < _VAST) | np.isin(values, _NO_DATA) | (values == no_data)] = np.nan
    if not (known := values[~np.isnan(values)]).size:
        return np.nan, np.nan
    low = np.quantile(known, _STRAY_SHARE, method="higher")
    high = np.quantile(known, 1 - _STRAY_SHARE, method="lower")
    # A small object is no stray: it fills at least 2×2 pixels.
    corners = [values[:-1, :-1], values[1:, :-1], values[:-1, 1:], values[1:, 1:]]
    brightest = np.fmax.reduce(np.minimum.reduce(corners), axis=None, initial=high)
    darkest = np.fmin.reduce(np.maximum.reduce(corners), axis=None, initial=low)
    return float(darkest), float(brightest)
