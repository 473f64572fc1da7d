"""Measures the values in an image's bands."""

from typing import NamedTuple, Self

import numpy as np

_SAMPLED_PIXELS = 2**20
_STRAY_SHARE = 1e-4  # of the pixels at each end, which may be hot or dead ones
_NO_DATA = (-9999, -32767, -32768)  # as rasters mark a gap, besides vast numbers and NaN
_VAST = 1e30
_NEARLY_ALL = 0.95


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
