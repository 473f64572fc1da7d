"""Cuts a large image into overlapping tiles, and runs each at the scale of the training."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from cmt_dense.console import progress
from cmt_dense.inference.base import Scale
from cmt_dense.media.header import Size
from cmt_dense.postprocessing import Postprocessing
from cmt_dense.structures import Tile

OVERLAP = 0.25
Predict = Callable[[Sequence[np.ndarray], Scale], list[Any]]


@dataclass(frozen=True)
class Tiling:
    size: Size  # of a tile, in the image's pixels
    scale: Scale  # from the image's pixels to the model's
    overlap: float

    def tiles(self, size: Size) -> list[Tile]:
        across, down = (_spans(*pair, self.overlap) for pair in zip(size, self.size, strict=True))
        overlap = (self.overlap * self.size[0], self.overlap * self.size[1])
        return [
            Tile((x[0], y[0], x[1], y[1]), (x[2], y[2], x[3], y[3]), overlap)
            for y, x in product(down, across)
        ]

    def predict(
        self, task: Postprocessing[Any], predict: Predict, image: np.ndarray, batch_size: int = 1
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
