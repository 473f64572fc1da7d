"""Puts our image reader at the head of a data set's pipeline."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform, LoadImageFromFile

from cmt_dense.media.header import Size
from cmt_dense.media.images import read_image
from cmt_dense.media.pixels import PLAIN, PixelRule


class LoadImage(BaseTransform):
    """Replaces mmcv's `LoadImageFromFile`, for any bit depth, band count and EXIF rotation."""

    def __init__(self, to_float32: bool = False) -> None:
        self.to_float32 = to_float32

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        pixels = image_of(results)
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.shape[2] == 3 else pixels.copy()
        results["img"] = pixels.astype(np.float32) if self.to_float32 else pixels
        results["img_shape"] = results["ori_shape"] = pixels.shape[:2]
        return results


def image_of(record: dict[str, Any]) -> np.ndarray:
    """Returns a record's image as RGB, or as the model's bands. CIFAR's records hold the pixels."""
    if "rgb" in record:
        return record["rgb"]
    path = Path(record["img_path"])
    rule = record.get("pixels", PLAIN)
    if window := record.get("window"):
        return window.cut((path, rule), lambda: read_image(path, window.whole, rule))
    return read_image(path, labelled_size(record), rule)


def labelled_size(record: dict[str, Any]) -> Size | None:
    if "width" in record:
        return record["width"], record["height"]
    if not (mask := record.get("mask") or record.get("seg_map_path")):
        return None
    from cmt_dense.data.labels.named_masks import size_of  # prediction needs no label reader

    return size_of(Path(mask) if isinstance(mask, str) else mask)


def rule_of(dataset: Any) -> PixelRule:
    """Returns the `PixelRule` of a data set inside any wrappers, or `PLAIN` if it has none."""
    while not hasattr(dataset, "pixels") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return getattr(dataset, "pixels", PLAIN)


class WithOurImageReader:
    """A data set mixin that swaps `LoadImageFromFile` for `LoadImage` in the pipeline.

    Configs keep the stock loader's name, which mmdet's inferencers look for. `pixels`, which --data
    sets, holds the bands to read and their intensity range.
    """

    def __init__(self, *args: Any, pixels: Mapping[str, Any] | None = None, **options: Any) -> None:
        self.pixels = PixelRule.from_config(pixels)
        super().__init__(*args, **options)

    def get_data_info(self, idx: int) -> dict[str, Any]:
        return {**super().get_data_info(idx), "pixels": self.pixels}  # type: ignore[misc]

    @property
    def pipeline(self) -> Any:
        return self._pipeline

    @pipeline.setter
    def pipeline(self, pipeline: Any) -> None:  # hooks also set it, in the middle of a run
        for position, step in enumerate(pipeline.transforms):
            if type(step) is LoadImageFromFile and step.color_type == "color":
                is_local = not (step.backend_args or step.file_client_args)
                pipeline.transforms[position] = LoadImage(step.to_float32) if is_local else step
        self._pipeline = pipeline
