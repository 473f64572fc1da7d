"""From logits to a label for each pixel, in memory that does not grow with the classes."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cmt_dense.data.media.header import Size
from cmt_dense.data.predictions import Segmentation, Tile

_COARSE_SIDE = 128


def label_pixels(logits: Tensor, size: Size, classes: Sequence[str], rated: bool) -> Segmentation:
    """With `rated`, the result has each label's probability too."""
    shape, dtype = size[::-1], np.min_scalar_type(len(classes))
    best = _enlarged(logits[0], shape).clone()
    labels = torch.zeros_like(best, dtype=torch.uint8 if dtype == np.uint8 else torch.int16)
    for label in range(1, len(logits)):
        plane = _enlarged(logits[label], shape)
        labels.masked_fill_(plane > best, label)
        torch.maximum(best, plane, out=best)
    chances = _enlarged(logits.softmax(dim=0).amax(dim=0), shape).cpu().numpy() if rated else None
    step = _grid_step(logits.shape[1:])
    coarse = logits[:, ::step, ::step].softmax(dim=0).amax(dim=0).cpu().numpy()
    return Segmentation(classes, labels.cpu().numpy().astype(dtype, copy=False), chances, coarse)


def join_labels(views: Iterable[tuple[Tile, Segmentation]], size: Size) -> Segmentation:
    """A pixel takes the label of the tile that is surest of it and has it farthest inside.

    Averaging logits would need a float for each class and pixel.
    """
    labels, claims = None, np.zeros(size[::-1], np.uint8)
    step, is_rated = _grid_step(size), False
    coarse = np.zeros_like(claims[::step, ::step], np.float32)
    for tile, found in views:
        certainty = 1 if found.certainty is None else found.certainty  # ONNX gives none
        labels = np.zeros_like(claims, found.labels.dtype) if labels is None else labels
        claim = (1 + 254 * certainty * _inwardness(tile, size)).astype(np.uint8)
        np.copyto(tile.crop(labels), found.labels, where=(wins := claim > tile.crop(claims)))
        if found.certainty is not None:
            left, top, right, bottom = (-(-edge // step) for edge in tile.box)
            points, is_rated = np.s_[-tile.box[1] % step :: step, -tile.box[0] % step :: step], True
            np.copyto(coarse[top:bottom, left:right], found.certainty[points], where=wins[points])
        np.maximum(tile.crop(claims), claim, out=tile.crop(claims))
    assert labels is not None
    return Segmentation(found.classes, labels, sureness=coarse if is_rated else None)


def _grid_step(sides: Sequence[int]) -> int:
    return -(-max(sides) // _COARSE_SIDE)


def _inwardness(tile: Tile, size: Size) -> np.ndarray:
    """From 0 at a cut edge to 1 where the overlap ends."""
    ramps = []
    for axis in (1, 0):
        start, end = tile.box[axis::2]
        steps, ramp = (
            np.arange(1, end - start + 1) / max(1, tile.overlap[axis]),
            np.ones(end - start),
        )
        if start > 0:
            ramp = np.minimum(ramp, steps)
        if end < size[axis]:
            ramp = np.minimum(ramp, steps[::-1])
        ramps.append(ramp.astype(np.float32))
    return np.outer(*ramps)


def _enlarged(plane: Tensor, shape: tuple[int, ...]) -> Tensor:
    if plane.shape == shape:
        return plane
    return F.interpolate(plane[None, None], shape, mode="bilinear")[0, 0]
