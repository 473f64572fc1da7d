"""Checks that images reach the published weights as they did in the authors' training."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from torch import nn

from cmt_dense.compat.devices import SWAP_FLAGS
from cmt_dense.errors import UserError

_TOLERANCE = 1  # grey levels; configs round ImageNet's statistics in several ways


class Normalization(NamedTuple):
    mean: list[float]
    std: list[float]
    bgr_to_rgb: bool

    @classmethod
    def of(cls, preprocessor: nn.Module | None) -> Self | None:
        """Reads the normalisation of a `data_preprocessor`. Returns None for an unknown kind."""
        swaps = [getattr(preprocessor, flag) for flag in SWAP_FLAGS if hasattr(preprocessor, flag)]
        if not swaps:
            return None
        mean = getattr(preprocessor, "mean", None)
        std = getattr(preprocessor, "std", None)
        return cls(_rounded(mean, 0), _rounded(std, 1), bool(swaps[0]))

    def __str__(self) -> str:
        return f"mean={self.mean}, std={self.std}, bgr_to_rgb={self.bgr_to_rgb}"


PUBLISHED = Normalization([123.675, 116.28, 103.53], [58.395, 57.12, 57.375], True)


def require_published(found: Normalization | None, source: str | Path) -> None:
    """Raises unless `found` is the normalisation that the published weights need.

    Other statistics, or BGR order, would otherwise spoil the results silently.
    """
    if found is None:
        return
    pairs = ((found.mean, PUBLISHED.mean), (found.std, PUBLISHED.std))
    fits = all(len(a) == len(b) and np.allclose(a, b, atol=_TOLERANCE) for a, b in pairs)
    if not (fits and found.bgr_to_rgb):
        raise UserError(
            f"{source}: these weights need model.data_preprocessor=dict({PUBLISHED}), but the "
            f"config has {found}. If your pipeline makes up the difference, set the backbone's "
            "check_normalization=False"
        )


def _rounded(values: Any, neutral: float) -> list[float]:
    return [neutral] * 3 if values is None else [round(v, 3) for v in values.flatten().tolist()]
