"""Mosaics with scale jitter, for boxes and instance masks."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import cv2
import numpy as np
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks

from cmt_dense.data.mm.jitter import Jitter, ScaledImage, View
from cmt_dense.structures import Patch, Record

_LEAST_VISIBLE = 0.2  # a piece is ignored below this share of what the view has room for
_LEAST_SIDE = 2  # of such a piece, below which it is not even worth ignoring
_MOST_EMPTY = 0.25  # the share of the added views that show an image without objects


class _Objects(NamedTuple):
    corners: np.ndarray  # [objects, 2, 2]
    labels: np.ndarray
    is_ignored: np.ndarray
    masks: list[Patch] | None


class _Odds(NamedTuple):
    by_class: np.ndarray
    up_to_image: np.ndarray  # cumulative, from 0 to 1


class Mosaic(Jitter[_Objects]):
    """Fills a canvas with views of four images, or of one, each at a scale of its own.

    `prob` is the share of the canvases that show four images. The other arguments are `Jitter`'s.
    """

    def __init__(self, *args: Any, prob: float = 0.75, **options: Any) -> None:
        super().__init__(*args, **options)
        self.prob = prob
        self._odds: _Odds | None = None

    def transform(self, results: Record) -> Record:
        dataset = results["dataset"]
        side = self.side
        odds = self._odds = self._odds or _odds_in(dataset.labels_by_sample(), self.balance)
        parts = _quarters(side) if np.random.random() < self.prob else [(0, 0, side, side)]
        others = odds.up_to_image.searchsorted(np.random.random(len(parts) - 1)).tolist()
        scenes = [self.scene(dataset, index) for index in (results["index"], *others)]
        canvas = self.canvas_for(scenes[0])
        found = []
        for scene, part in zip(scenes, parts, strict=True):
            view = self.paste(scene, part, self._focused(scene, odds), canvas)
            found.append(_shown(scene.labels, view, side))
        boxes, labels, is_ignored, masks = (np.concatenate(x) for x in zip(*found, strict=True))
        results.update(img=canvas, img_shape=(side, side), ori_shape=(side, side))
        results.update(gt_bboxes=HorizontalBoxes(boxes.astype(np.float32)), scale_factor=(1.0, 1.0))
        results.update(gt_bboxes_labels=labels, gt_ignore_flags=is_ignored)
        results["img_path"] = " + ".join(scene.path for scene in scenes)  # for error messages
        if scenes[0].labels.masks is not None:
            results["gt_masks"] = BitmapMasks(masks, side, side)
        return results

    def labels_in(self, record: Record, size: Sequence[int]) -> _Objects:
        factors = np.divide(size, record["img"].shape[1::-1])
        masks = None
        if "gt_masks" in record:
            masks = [Patch.of(each).scaled(*factors) for each in record["gt_masks"].to_ndarray()]
        corners = record["gt_bboxes"].numpy().reshape(-1, 2, 2) * factors
        return _Objects(corners, record["gt_bboxes_labels"], record["gt_ignore_flags"], masks)

    def _focused(self, scene: ScaledImage[_Objects], odds: _Odds) -> np.ndarray | None:
        rows = np.flatnonzero(~scene.labels.is_ignored)
        if not len(rows) or np.random.random() >= self.focus:
            return None
        weights = odds.by_class.take(scene.labels.labels[rows], mode="clip")
        return scene.labels.corners[np.random.choice(rows, p=weights / weights.sum())]


def _odds_in(labels: Sequence[np.ndarray], balance: float) -> _Odds:
    """Returns the sampling weights of the classes and the images, which favour rare classes.

    An image is weighted by its rarest class, and an empty image as if it had the commonest.
    """
    objects = np.bincount(np.concatenate(labels), minlength=1).clip(min=1)
    images = np.bincount(np.concatenate(list(map(np.unique, labels))), minlength=1).clip(min=1)
    weights = np.array([float(images[x].min(initial=images.max())) ** -balance for x in labels])
    is_empty = np.array([not len(x) for x in labels])
    if is_empty.any() and not is_empty.all():  # each is still the first view of a canvas
        allowed = weights[~is_empty].sum() * _MOST_EMPTY / (1 - _MOST_EMPTY)
        weights[is_empty] *= min(1, allowed / weights[is_empty].sum())
    totals = np.cumsum(weights)
    return _Odds(objects.astype(float) ** -balance, totals / totals[-1])


def _shown(objects: _Objects, view: View, side: int) -> tuple[np.ndarray, ...]:
    """Returns the boxes, labels, ignore flags and masks in a view, in canvas coordinates."""
    boxes = (objects.corners - view.start) * view.size / view.taken
    seen = boxes.clip(0, view.size)
    is_thick = (seen[:, 1] - seen[:, 0]).min(axis=1) >= _LEAST_SIDE
    rows = np.flatnonzero(is_thick | ~_is_sliver(seen, boxes, view))
    mask_count = 0 if objects.masks is None else len(rows)
    masks = np.zeros((mask_count, side, side), np.uint8)
    for mask, row in zip(masks, rows, strict=False):
        assert objects.masks is not None
        inside = objects.masks[row].within((*view.start, *(view.start + view.taken)))
        mask[view.target] = shown = _resized_mask(inside, view.size)
        if not np.array_equal(seen[row], boxes[row]):  # a cut object may end before the cut
            seen[row] = np.reshape(Patch.of(shown).box, (2, 2))
    flags = (objects.is_ignored | _is_sliver(seen, boxes, view))[rows]
    return (seen[rows] + view.place).reshape(-1, 4), objects.labels[rows], flags, masks


def _is_sliver(seen: np.ndarray, boxes: np.ndarray, view: View) -> np.ndarray:
    most = np.minimum(boxes[:, 1] - boxes[:, 0], view.size).prod(axis=1)
    return (seen[:, 1] - seen[:, 0]).prod(axis=1) < _LEAST_VISIBLE * most


def _quarters(side: int) -> list[tuple[int, int, int, int]]:
    """Splits the canvas into four rectangles at a random point. The largest comes first."""
    x, y = (np.random.uniform(0.25, 0.75, 2) * side).astype(int).tolist()
    spans = product(((0, x), (x, side)), ((0, y), (y, side)))
    parts = [(left, top, right, bottom) for (left, right), (top, bottom) in spans]
    return sorted(parts, key=lambda part: (part[0] - part[2]) * (part[3] - part[1]))


def _resized_mask(bitmap: np.ndarray, size: Sequence[int] | np.ndarray) -> np.ndarray:
    """Resizes a boolean mask. One that becomes thinner than a pixel keeps a pixel's width."""
    levels = bitmap.astype(np.uint8) * 255
    resized = cv2.resize(levels, tuple(size)) > 127
    if 2 * np.count_nonzero(resized) * bitmap.size >= np.count_nonzero(bitmap) * resized.size:
        return resized
    covered = cv2.resize(levels.astype(np.float32), tuple(size), interpolation=cv2.INTER_AREA)
    return covered >= covered.max() / 2
