"""Intervals for scores and their differences, from drawing the images again with replacement."""

import warnings

import numpy as np

from cmt_dense.tasks.judging import Scorer

RESAMPLINGS = 1000
_ENDS = (2.5, 97.5)


def resampled(score: Scorer, identities: list[str]) -> np.ndarray:
    """[resamplings, figures]. Runs on the same images get the same draws, in whatever order.

    So what the images' own difficulty adds to both scores cancels in their difference.
    """
    order = np.argsort(identities, kind="stable")
    generator = np.random.default_rng([int(identities[n][:8], 16) for n in order])
    draws = (generator.integers(len(order), size=len(order)) for _ in range(RESAMPLINGS))
    return np.array([score(np.bincount(order[x], minlength=len(order)) * 1.0) for x in draws])


def interval(samples: np.ndarray) -> tuple[float, float]:
    """Of 95%. A draw that holds none of a class says nothing about it."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, high = np.nanpercentile(samples, _ENDS)
    return float(low), float(high)
