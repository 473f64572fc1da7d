"""Cuts training views at random scales. `ScaledCrop` does so for label masks."""

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmengine.dataset import Compose

from cmt_dense.data.mm.image_cache import ImageCache
from cmt_dense.media.masks import IGNORED
from cmt_dense.structures import Record

Labels = TypeVar("Labels")

GREY = 114
_MULTIPLE = 32
USUAL_AREA = 0.5
_SHARPEST_RATIO = 1.5  # images are cached at up to this times their test size, then enlarged
_SEARCH_STEP = 3  # pixels


class ScaledImage(NamedTuple, Generic[Labels]):
    image: np.ndarray
    labels: Labels
    fit: float  # the factor by which evaluation would resize it
    path: str


class View(NamedTuple):
    """A crop of an image, and where it goes on a canvas. Each field is (x, y)."""

    start: np.ndarray
    taken: np.ndarray
    place: np.ndarray
    size: np.ndarray

    @property
    def source(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start[::-1], (self.start + self.taken)[::-1]))

    @property
    def target(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.place[::-1], (self.place + self.size)[::-1]))


class Jitter(BaseTransform, Generic[Labels]):
    """The base of the transforms that resize and crop at a random scale.

    In a pipeline, it follows the steps that load an image and its labels. It runs those steps
    itself, and caches the result while there is room. It takes any number of bands, and depends on
    the seed alone, so that a run resumes exactly.

    Args:
        scale: The (width, height) that a test image is fitted to.
        ratio_range: A view is that size times a factor from this range, most often a middle one.
        area: The square canvas's area, as a share of `scale`'s. Small views make more steps.
        focus: The share of the views that are placed on a labelled thing, not at random.
        balance: How far rare classes are favoured, from 0 for not at all to 1 for evenly.
        colour: The most by which the contrast of an RGB image changes. Its brightness and tint
            change by less.
    """

    def __init__(
        self,
        scale: Sequence[int],
        ratio_range: Sequence[float] = (0.4, 2.5),
        area: float = USUAL_AREA,
        focus: float = 0.75,
        balance: float = 0.5,
        colour: float = 0,
    ) -> None:
        self.scale = tuple(scale)
        self.ratio_range = tuple(ratio_range)
        self.focus = focus
        self.balance = balance
        self.colour = colour
        self.side = canvas_side(scale, area)
        self._cache: ImageCache[ScaledImage[Labels]] = ImageCache()

    def labels_in(self, record: Record, size: Sequence[int]) -> Labels:
        """Returns the labels of a loaded record, scaled for its image resized to `size`."""
        raise NotImplementedError

    def scene(self, dataset: Any, index: int) -> ScaledImage[Labels]:
        if (kept := self._cache.get(index)) is not None:
            return kept
        steps = dataset.pipeline.transforms
        record: Any = Compose(steps[: steps.index(self)])(dataset.get_data_info(index))
        image = record["img"]
        sides = sorted(record["img"].shape[:2])
        fit = min(min(self.scale) / sides[0], max(self.scale) / sides[1])
        shrink = min(1, fit * _SHARPEST_RATIO)
        size = [max(1, round(side * shrink)) for side in image.shape[1::-1]]
        labels = self.labels_in(record, size)
        scene = ScaledImage(
            cv2.resize(image, size), labels, fit / shrink, str(record.get("img_path"))
        )
        if "window" not in record:  # a window moves each time that it is used
            self._cache.put(index, scene, scene.image.nbytes)
        return scene

    def canvas_for(self, scene: ScaledImage[Labels]) -> np.ndarray:
        return np.full((self.side, self.side, scene.image.shape[2]), GREY, scene.image.dtype)

    def paste(
        self,
        scene: ScaledImage[Labels],
        part: Sequence[int],
        box: np.ndarray | None,
        canvas: np.ndarray,
    ) -> View:
        """Pastes a random view of `scene` into `part` of the canvas, and returns that view.

        `part` is (left, top, right, bottom). `box`, if given, holds the two corners of a region
        that the view should show.
        """
        corner = np.array(part[:2])
        room = np.subtract(part[2:], part[:2])
        whole = np.array(scene.image.shape[1::-1])
        low, high = np.log(self.ratio_range)
        factor = scene.fit * math.exp(np.random.uniform(low, high, 2).mean())
        if box is not None:
            fitting = (room / np.maximum(box[1] - box[0], 1)).min()
            factor = max(min(factor, fitting), scene.fit * self.ratio_range[0])
        taken = np.clip(np.round(room / factor), 1, whole).astype(int)
        first, last = (0, whole - taken + 1) if box is None else (box[1] - taken, box[0])
        start = np.clip(first + np.random.random(2) * (last - first), 0, whole - taken).astype(int)
        size = np.clip(np.round(taken * factor), 1, room).astype(int)
        view = View(start, taken, corner + np.random.randint(room - size + 1), size)
        canvas[view.target] = recoloured(cv2.resize(scene.image[view.source], size), self.colour)
        return view


def canvas_side(scale: Sequence[int], area: float = USUAL_AREA) -> int:
    return max(2, round(math.sqrt(area * math.prod(scale)) / _MULTIPLE)) * _MULTIPLE


def recoloured(image: np.ndarray, most: float) -> np.ndarray:
    """Randomly changes an RGB image's contrast, brightness and tint.

    Other images are returned unchanged, since their bands may be measurements.
    """
    if image.shape[2] != 3 or not most:
        return image
    contrast, brightness, *tint = np.random.uniform(-most, most, 5)
    gains = (1 + contrast) * (1 + np.array(tint) / 4)
    return cv2.transform(image, np.c_[np.diag(gains), [64 * brightness] * 3])


class WithJitter:
    """A data set mixin that leaves the loading to the pipeline's `Jitter`, if there is one."""

    pipeline: Any

    def prepare_data(self, idx: int) -> Any:
        steps = self.pipeline.transforms
        record = {**self.get_data_info(idx), "dataset": self, "index": idx}  # type: ignore[attr-defined]
        first = next((n for n, step in enumerate(steps) if isinstance(step, Jitter)), 0)
        return Compose(steps[first:])(record)


class ScaledCrop(Jitter[np.ndarray]):
    """Fills a canvas with a view of one image. It takes `Jitter`'s arguments.

    It makes no mosaic, which would hide where things lie in a scene: a segmenter relies on that.
    """

    def transform(self, results: Record) -> Record:
        scene = self.scene(results["dataset"], results["index"])
        side = self.side
        canvas = self.canvas_for(scene)
        labels = np.full((side, side), IGNORED, scene.labels.dtype)
        view = self.paste(scene, (0, 0, side, side), self._focused(scene.labels), canvas)
        labels[view.target] = _resized(scene.labels[view.source], view.size)
        results.update(img=canvas, img_shape=(side, side), ori_shape=(side, side))
        results.update(gt_seg_map=labels, seg_fields=["gt_seg_map"], scale_factor=(1.0, 1.0))
        return results

    def labels_in(self, record: Record, size: Sequence[int]) -> np.ndarray:
        return _resized(record["gt_seg_map"], size)

    def _focused(self, labels: np.ndarray) -> np.ndarray | None:
        """Picks a pixel to show, as a box, or None. Pixels of smaller classes are more likely."""
        grid = labels[::_SEARCH_STEP, ::_SEARCH_STEP]
        areas = np.bincount(grid[grid != IGNORED])
        if not areas.any() or np.random.random() >= self.focus:
            return None
        weights = areas / areas.clip(min=1) ** float(self.balance)
        pixels = np.argwhere(grid == np.random.choice(len(areas), p=weights / weights.sum()))
        return np.stack([pixels[np.random.randint(len(pixels)), ::-1] * _SEARCH_STEP] * 2)


def _resized(labels: np.ndarray, size: Sequence[int] | np.ndarray) -> np.ndarray:
    """Resizes labels. OpenCV's plain nearest neighbour would shift them by half a pixel."""
    return cv2.resize(labels, tuple(size), interpolation=cv2.INTER_NEAREST_EXACT)
