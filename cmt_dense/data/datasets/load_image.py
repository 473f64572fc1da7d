"""Puts our image reader at the head of a data set's pipeline."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform, LoadImageFromFile

from cmt_dense.data.media.images import Size, read_header, read_image


class LoadImage(BaseTransform):
    """As mmcv's `LoadImageFromFile`, but right for 16-bit images and for EXIF rotations."""

    def __init__(self, to_float32: bool = False) -> None:
        self.to_float32 = to_float32

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        pixels = cv2.cvtColor(image_of(results), cv2.COLOR_RGB2BGR)
        results["img"] = pixels.astype(np.float32) if self.to_float32 else pixels
        results["img_shape"] = results["ori_shape"] = pixels.shape[:2]
        return results


def image_of(record: dict[str, Any]) -> np.ndarray:
    """As RGB. A record that has no file, as in CIFAR or in prediction, holds its pixels."""
    if "rgb" in record:
        return record["rgb"]
    return read_image(Path(record["img_path"]), labelled_size(record))


def labelled_size(record: dict[str, Any]) -> Size | None:
    if "width" in record:
        return record["width"], record["height"]
    return read_header(Path(record["seg_map_path"])).stored if record.get("seg_map_path") else None


class WithOurImageReader:
    """For data sets. Configs keep the stock loader's name, which mmdet's inferencers look for."""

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
