"""COCO's average precision, for detections that have been matched already."""

import numpy as np

_RECALLS = np.linspace(0, 1, 101)


def average_precision(found: np.ndarray, made: np.ndarray, objects: float) -> float:
    """`found` and `made` count the hits and all the detections so far, at each hit in turn."""
    if not objects:
        return np.nan
    precisions = np.maximum.accumulate((found / np.maximum(made, 1))[::-1])[::-1]
    return float(np.append(precisions, 0)[np.searchsorted(found / objects, _RECALLS)].mean())
