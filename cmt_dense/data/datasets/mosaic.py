"""Mosaics with scale jitter, for boxes and instance masks."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks

from cmt_dense.data.patch import Patch

Record = dict[str, Any]
Part = tuple[int, int, int, int]  # left, top, right, bottom

_GREY = 114
_LEAST_VISIBLE = 0.2  # of an object, or of the part that it fills
_LEAST_SIDE = 2
_CACHE_BYTES = 2**29


class _Scene(NamedTuple):
    image: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    is_ignored: np.ndarray
    masks: list[Patch] | None
    fit: float  # the factor by which evaluation would resize it


class Mosaic(BaseTransform):
    """Fills a canvas of `scale` with an image at a random scale, or with four if it shrinks.

    An enlarged image has the canvas to itself, or the seams would cut most of its objects.
    It follows the steps that load an image and its labels, and replaces resizing and cropping.
    Unlike mmdet's mosaics, it takes any number of bands, resizes only what shows, and depends on
    the seed alone, so that a run resumes exactly.

    Args:
        scale: The canvas's (width, height), which is also the size that a test image is fitted to.
        ratio_range: Each image is that size times a factor from this range.
        prob: The share of the shrunk images that are joined by three more.
    """

    def __init__(
        self, scale: Sequence[int], ratio_range: Sequence[float] = (0.4, 2.5), prob: float = 1
    ) -> None:
        self.scale, self.ratio_range, self.prob = tuple(scale), tuple(ratio_range), prob
        self._kept: dict[int, _Scene] = {}
        self._kept_bytes = 0

    def transform(self, results: Record) -> Record:
        first, (width, height) = self._scene(results, self.ratio_range[1]), self.scale
        if (height > width) != (first.image.shape[0] > first.image.shape[1]):
            width, height = height, width
        canvas = np.full((height, width, first.image.shape[2]), _GREY, first.image.dtype)
        ratio, parts = _drawn(*self.ratio_range), [(0, 0, width, height)]
        if ratio < 1 and np.random.random() < self.prob:
            parts = _quarters(width, height)
        ratios = [ratio, *(_drawn(self.ratio_range[0], 1) for _ in parts[1:])]
        scenes = [first, *(self._other(results["dataset"]) for _ in parts[1:])]
        found = [self._paste(*each, canvas) for each in zip(scenes, ratios, parts, strict=True)]
        boxes, labels, is_ignored, masks = (np.concatenate(x) for x in zip(*found, strict=True))
        results.update(img=canvas, img_shape=(height, width), scale_factor=(1.0, 1.0))
        results.update(gt_bboxes=HorizontalBoxes(boxes.astype(np.float32)))
        results.update(gt_bboxes_labels=labels, gt_ignore_flags=is_ignored)
        if first.masks is not None:
            results["gt_masks"] = BitmapMasks(masks, height, width)
        return results

    def _other(self, dataset: Any) -> _Scene:
        """Each image is decoded once, while there is room. A window is new each time."""
        index = int(np.random.randint(len(dataset)))
        if index in self._kept:
            return self._kept[index]
        record = dataset.get_data_info(index)
        for step in dataset.pipeline.transforms[: dataset.pipeline.transforms.index(self)]:
            record = step(record)
        scene = self._scene(record, 1)
        if "window" not in record and self._kept_bytes < _CACHE_BYTES:
            self._kept[index] = scene
            self._kept_bytes += scene.image.nbytes
        return scene

    def _scene(self, record: Record, largest: float) -> _Scene:
        """No larger than the `largest` ratio needs."""
        image, boxes = record["img"], record["gt_bboxes"].numpy()
        sides = sorted(image.shape[:2])
        fit = min(min(self.scale) / sides[0], max(self.scale) / sides[1])
        masks = None
        if "gt_masks" in record:
            masks = list(map(Patch.of, record["gt_masks"].to_ndarray()))
        if (shrink := fit * largest) < 1:
            size = [max(1, round(side * shrink)) for side in image.shape[1::-1]]
            x, y = np.divide(size, image.shape[1::-1])
            image, boxes, fit = cv2.resize(image, size), boxes * [x, y, x, y], fit / shrink
            masks = masks and [each.scaled(x, y) for each in masks]
        return _Scene(
            image, boxes, record["gt_bboxes_labels"], record["gt_ignore_flags"], masks, fit
        )

    def _paste(
        self, scene: _Scene, ratio: float, part: Part, canvas: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        factor = scene.fit * ratio
        corner, room = np.array(part[:2]), np.subtract(part[2:], part[:2])
        whole = np.array(scene.image.shape[1::-1])
        # What shows of the image, in its own pixels, and the place on the canvas that it takes.
        taken = np.clip(np.round(room / factor), 1, whole).astype(int)
        start = np.random.randint(whole - taken + 1)
        size = np.clip(np.round(taken * factor), 1, room).astype(int)
        place = corner + np.random.randint(room - size + 1)
        source, (x, y) = (*start, *(start + taken)), place
        target = np.s_[y : y + size[1], x : x + size[0]]
        canvas[target] = cv2.resize(scene.image[source[1] : source[3], source[0] : source[2]], size)

        boxes = (scene.boxes.reshape(-1, 2, 2) - start) * size / taken
        seen = boxes.clip(0, size)
        rows = np.flatnonzero((seen[:, 1] - seen[:, 0]).min(axis=1) >= _LEAST_SIDE)
        masks = np.zeros((len(rows) * (scene.masks is not None), *canvas.shape[:2]), np.uint8)
        for mask, row in zip(masks, rows, strict=False):
            assert scene.masks is not None
            shown = cv2.resize(scene.masks[row].within(source).view(np.uint8) * 255, size) > 127
            mask[target] = shown
            if not np.array_equal(seen[row], boxes[row]):  # a cut object may end before the cut
                seen[row] = np.reshape(Patch.of(shown).box, (2, 2))
        visible, area = ((each[:, 1] - each[:, 0]).prod(axis=1) for each in (seen, boxes))
        is_sliver = visible < _LEAST_VISIBLE * np.minimum(area, size.prod())
        flags = (scene.is_ignored | is_sliver)[rows]
        return (seen[rows] + place).reshape(-1, 4), scene.labels[rows], flags, masks


def _drawn(low: float, high: float) -> float:
    return math.exp(np.random.uniform(math.log(low), math.log(high)))


def _quarters(width: int, height: int) -> list[Part]:
    """The largest comes first."""
    x, y = (np.random.uniform(0.25, 0.75, 2) * (width, height)).astype(int).tolist()
    spans = product(((0, x), (x, width)), ((0, y), (y, height)))
    parts = [(left, top, right, bottom) for (left, right), (top, bottom) in spans]
    return sorted(parts, key=lambda part: (part[0] - part[2]) * (part[3] - part[1]))
