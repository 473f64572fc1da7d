"""Applies --tile, --scale and --overlap to a trained model."""

import math

import numpy as np

from cmt_dense.data.media.header import Size
from cmt_dense.errors import UserError
from cmt_dense.inference.trained import TrainedModel
from cmt_dense.tasks.image_size import typical_size
from cmt_dense.tasks.tiling import Tiling

_LEAST_INPUT = 32  # pixels on a side, as the model sees a tile
_LONGEST_SIDE = 2**15  # twice that of the largest square image that can be read


def tiling_for(
    trained: TrainedModel, size: Size | None, scale: float | None, overlap: float
) -> Tiling:
    """By default, a tile has the size of the typical training image, and its scale."""
    if not trained.task.is_dense:
        raise UserError("--tile: a classifier gives one answer for a whole image")
    if scale is not None and not 0 < scale <= 64:
        raise UserError(f"--scale {scale}: must be above 0, and at most 64")
    typical = trained.setup.record.typical_image
    if typical is None and (dataset := trained.training_set()):  # of the stock scripts
        typical = typical_size(dataset)
    if typical is not None:
        factors = Tiling.like_training(trained, typical).scale
        seen = np.multiply(typical, factors)
    elif scale is not None:
        seen = trained.task.image_size(trained.cfg) or (512, 512)
    else:
        raise UserError(
            f"{trained.checkpoint}: does not record the size of its training images, and they "
            "are not here. Pass --scale F, the factor by which training resized them"
        )
    x, y = (scale, scale) if scale else map(float, factors)
    if scale is not None and max(seen) / scale > _LONGEST_SIDE and size is None:
        raise UserError(
            f"--scale {scale}: is so small that one tile would be {max(seen) / scale:,.0f} "
            "pixels across. It is the factor by which a tile is resized, such as 0.5"
        )
    size = size or (round(seen[0] / x), round(seen[1] / y))
    if min(size[0] * x, size[1] * y) < _LEAST_INPUT:
        raise UserError(f"--tile: must be {math.ceil(_LEAST_INPUT / min(x, y))} pixels or more")
    return Tiling(size, (x, y), overlap)
