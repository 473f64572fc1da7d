"""Cuts a large image into overlapping tiles, and runs each at the scale of the training."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np

from cmt_dense.console import progress
from cmt_dense.errors import UserError
from cmt_dense.inference.model import Forward, Scale, TrainedModel
from cmt_dense.media.header import Size
from cmt_dense.structures import Tile
from cmt_dense.tasks.base import AnyTask
from cmt_dense.tasks.image_size import typical_size

OVERLAP = 0.25
Predict = Callable[[Sequence[np.ndarray], Scale], list[Any]]

_LEAST_INPUT = 32  # pixels on a side, as the model sees a tile
_LONGEST_SIDE = 2**15  # twice that of the largest square image that can be read


@dataclass(frozen=True)
class Tiling:
    size: Size  # of a tile, in the image's pixels
    scale: Scale  # from the image's pixels to the model's
    overlap: float

    @classmethod
    def like_training(cls, forward: Forward, size: Size, overlap: float = OVERLAP) -> Self:
        """Returns a tiling with tiles of `size`, scaled as a training image of that size was."""
        x, y = forward.blank(size)["data_samples"][0].get("scale_factor", (1, 1))
        return cls(size, (float(x), float(y)), overlap)

    def tiles(self, size: Size) -> list[Tile]:
        across, down = (_spans(*pair, self.overlap) for pair in zip(size, self.size, strict=True))
        overlap = (self.overlap * self.size[0], self.overlap * self.size[1])
        return [
            Tile((x[0], y[0], x[1], y[1]), (x[2], y[2], x[3], y[3]), overlap)
            for y, x in product(down, across)
        ]

    def predict(
        self, task: AnyTask, predict: Predict, image: np.ndarray, batch_size: int = 1
    ) -> Any:
        size = (image.shape[1], image.shape[0])

        def views(tiles: list[Tile]) -> Iterator[tuple[Tile, Any]]:
            with progress("Tiles", len(tiles), "tile", delay=2) as bar:
                for start in range(0, len(tiles), batch_size):
                    batch = tiles[start : start + batch_size]
                    found = predict([tile.crop(image) for tile in batch], self.scale)
                    yield from zip(batch, found, strict=True)
                    bar.update(len(batch))

        return task.join_tiles(views(self.tiles(size)), size)


def _spans(length: int, side: int, overlap: float) -> list[tuple]:
    """Returns (start, end, core start, core end) for evenly spaced, full-size tiles on an axis."""
    side = min(side, length)
    count = math.ceil((length - side) / max(1, side * (1 - overlap))) + 1
    starts = np.linspace(0, length - side, count).round().astype(int)
    borders = [-math.inf, *((starts[:-1] + side + starts[1:]) / 2).tolist(), math.inf]
    return [(start, start + side, *borders[n : n + 2]) for n, start in enumerate(starts.tolist())]


def tiling_for(
    trained: TrainedModel, size: Size | None, scale: float | None, overlap: float
) -> Tiling:
    """Returns a model's tiling, by default at a typical training image's size and scale."""
    trained.task.require_any_size("--tile")
    if scale is not None and not 0 < scale <= 64:
        raise UserError(f"--scale {scale}: must be above 0, and at most 64")
    typical = trained.setup.record.typical_image
    if typical is None and (dataset := trained.training_set()):  # stock scripts record no size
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
