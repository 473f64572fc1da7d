"""Cuts a large image into overlapping tiles, and runs each at the scale of the training."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from mmengine.registry import DATASETS
from tqdm import tqdm

from cmt_dense.data.images import Size
from cmt_dense.data.predictions import Detections, Segmentation
from cmt_dense.engine.data_facts import typical_size
from cmt_dense.engine.data_options import require_data
from cmt_dense.engine.image_size import image_size_of
from cmt_dense.engine.tasks import in_scope
from cmt_dense.errors import UserError
from cmt_dense.inference.passes import Scale, detect, label_pixels
from cmt_dense.inference.seams import Tile, merge_objects
from cmt_dense.inference.trained import TrainedModel

_LEAST_INPUT = 32  # pixels on a side, as the model sees a tile
_LONGEST_SIDE = 2**15  # twice that of the largest square image that can be read


@dataclass(frozen=True)
class Tiling:
    size: Size  # of a tile, in the image's pixels
    scale: Scale  # from those to the model's
    overlap: float

    @classmethod
    def for_model(
        cls, trained: TrainedModel, size: Size | None, scale: float | None, overlap: float
    ) -> Self:
        """By default, a tile has the size of the typical training image, and its scale."""
        if trained.task == "classification":
            raise UserError("--tile: a classifier gives one answer for a whole image")
        if not 0 <= overlap <= 0.5:
            raise UserError(f"--overlap {overlap}: must be from 0 to 0.5")
        if scale is not None and not 0 < scale <= 64:
            raise UserError(f"--scale {scale}: must be above 0, and at most 64")
        typical = trained.setting("typical_image") or _typical_from_data(trained)
        if typical is not None:
            blank = np.zeros((typical[1], typical[0], 3), np.uint8)
            factors = trained.prepare(blank)["data_samples"][0].get("scale_factor", (1, 1))
            seen = np.multiply(typical, factors)
        elif scale is not None:
            seen = image_size_of(trained.cfg) or (512, 512)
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
        return cls(size, (x, y), overlap)

    def tiles(self, size: Size) -> list[Tile]:
        across, down = (_spans(*pair, self.overlap) for pair in zip(size, self.size, strict=True))
        return [
            Tile((x[0], y[0], x[1], y[1]), (x[2], y[2], x[3], y[3]))
            for y, x in product(down, across)
        ]

    def detect(self, trained: TrainedModel, image: np.ndarray) -> Detections:
        views = [(tile, detect(trained, crop, self.scale)) for tile, crop in self._crops(image)]
        return merge_objects(views, (image.shape[1], image.shape[0]))

    def segment(self, trained: TrainedModel, image: np.ndarray) -> Segmentation:
        """A pixel takes the label of the tile that is surest of it and has it farthest inside.

        Averaging logits would need a float for each class and pixel.
        """
        labels = np.zeros(image.shape[:2], np.min_scalar_type(len(trained.classes)))
        claims = np.zeros(image.shape[:2], np.uint8)
        for tile, crop in self._crops(image):
            found, chances = label_pixels(trained, crop, self.scale, rated=True)
            assert chances is not None
            claim = (1 + 254 * chances * self._inwardness(tile, image.shape)).astype(np.uint8)
            place = np.s_[tile.box[1] : tile.box[3], tile.box[0] : tile.box[2]]
            np.copyto(labels[place], found, where=claim > claims[place])
            np.maximum(claims[place], claim, out=claims[place])
        return Segmentation(trained.classes, labels)

    def _crops(self, image: np.ndarray) -> Iterator[tuple[Tile, np.ndarray]]:
        tiles = self.tiles((image.shape[1], image.shape[0]))
        for tile in tqdm(tiles, "Tiles", leave=False, delay=2, mininterval=1, file=sys.stderr):
            left, top, right, bottom = tile.box
            yield tile, image[top:bottom, left:right]

    def _inwardness(self, tile: Tile, shape: tuple[int, ...]) -> np.ndarray:
        """From 0 at a cut edge to 1 where the overlap ends."""
        ramps = []
        for axis in (1, 0):
            start, end, reach = *tile.box[axis::2], max(1, self.overlap * self.size[axis])
            steps, ramp = np.arange(1, end - start + 1) / reach, np.ones(end - start)
            if start > 0:
                ramp = np.minimum(ramp, steps)
            if end < shape[1 - axis]:
                ramp = np.minimum(ramp, steps[::-1])
            ramps.append(ramp.astype(np.float32))
        return np.outer(*ramps)


def _spans(length: int, side: int, overlap: float) -> list[tuple]:
    """Each tile's start and end, then its core's. All are whole, and evenly spaced."""
    side = min(side, length)
    count = math.ceil((length - side) / max(1, side * (1 - overlap))) + 1
    starts = np.linspace(0, length - side, count).round().astype(int)
    borders = [-math.inf, *((starts[:-1] + side + starts[1:]) / 2).tolist(), math.inf]
    return [(start, start + side, *borders[n : n + 2]) for n, start in enumerate(starts.tolist())]


def _typical_from_data(trained: TrainedModel) -> Size | None:
    """For a checkpoint of the stock scripts."""
    try:
        require_data(trained.cfg, ["train"])
        with in_scope(trained.cfg):
            return typical_size(DATASETS.build(trained.cfg.train_dataloader.dataset))
    except (UserError, OSError, AttributeError):
        return None
