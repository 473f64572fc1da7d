"""Crops with scale jitter, for label masks."""

from collections.abc import Sequence

import cv2
import numpy as np

from cmt_dense.data.datasets.jitter import Jitter, Record
from cmt_dense.data.media.masks import IGNORED

_SEARCH_STEP = 3  # pixels


class ScaledCrop(Jitter[np.ndarray]):
    """Fills a canvas with a view of one image. It takes `Jitter`'s arguments.

    A mosaic would hide where things lie in a scene, which a segmenter has much use for.
    """

    def transform(self, results: Record) -> Record:
        scene, side = self.scene(results["dataset"], results["index"]), self.side
        canvas, labels = self.canvas_for(scene), np.full((side, side), IGNORED, scene.labels.dtype)
        view = self.paste(scene, (0, 0, side, side), self._focused(scene.labels), canvas)
        labels[view.target] = _resized(scene.labels[view.source], view.size)
        results.update(img=canvas, img_shape=(side, side), ori_shape=(side, side))
        results.update(gt_seg_map=labels, seg_fields=["gt_seg_map"], scale_factor=(1.0, 1.0))
        return results

    def labels_in(self, record: Record, size: Sequence[int]) -> np.ndarray:
        return _resized(record["gt_seg_map"], size)

    def _focused(self, labels: np.ndarray) -> np.ndarray | None:
        """A pixel, as a box. Those of the image's smaller classes are the likelier."""
        grid = labels[::_SEARCH_STEP, ::_SEARCH_STEP]
        areas = np.bincount(grid[grid != IGNORED])
        if not areas.any() or np.random.random() >= self.focus:
            return None
        weights = areas / areas.clip(min=1) ** float(self.balance)
        pixels = np.argwhere(grid == np.random.choice(len(areas), p=weights / weights.sum()))
        return np.stack([pixels[np.random.randint(len(pixels)), ::-1] * _SEARCH_STEP] * 2)


def _resized(labels: np.ndarray, size: Sequence[int] | np.ndarray) -> np.ndarray:
    """OpenCV's usual nearest neighbour would shift them by half a pixel against the image."""
    return cv2.resize(labels, tuple(size), interpolation=cv2.INTER_NEAREST_EXACT)
