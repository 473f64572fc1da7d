"""The part of each task that needs neither PyTorch nor OpenMMLab, and so serves ONNX files."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from cmt_dense.errors import UserError
from cmt_dense.media.header import MAX_PIXELS, Size
from cmt_dense.postprocessing.merge_tiles import join_labels, merge_objects
from cmt_dense.runs.record import RunRecord
from cmt_dense.structures import (
    COCO_MOST_OBJECTS,
    USUAL_THRESHOLD,
    Classification,
    Detections,
    Patch,
    Prediction,
    Segmentation,
    Tile,
    resized_labels,
)

Found = TypeVar("Found", bound=Prediction)
Arrays = Mapping[str, np.ndarray]  # an exported file's outputs, by name

_MOST_SCORES = 2**28  # an ONNX file holds a value for each pixel of each object or class


class Postprocessing(ABC, Generic[Found]):
    name: str  # as index.json, exported files and `Predictor.task` give it
    prediction: type[Found]
    default_threshold: float | None = None  # the least score worth showing, if objects have scores

    @abstractmethod
    def read_exported(self, found: Arrays, size: Size, classes: Sequence[str]) -> Found:
        """Converts an ONNX file's outputs for an image of this size into a prediction."""

    def most_pixels(self, classes: int) -> int:
        """Returns the size of the largest image whose outputs an ONNX file should build whole."""
        return MAX_PIXELS

    def enlarged(self, found: Found, size: Size) -> Found:
        """Returns the prediction for an image of `size`, from that for a smaller copy."""
        return found

    def join_tiles(self, views: Iterable[tuple[Tile, Found]], size: Size) -> Found:
        raise NotImplementedError

    def category_ids(self, record: RunRecord, classes: int) -> Sequence[int]:
        """Returns each class's id in the results, for when no label file gives them."""
        return range(classes)

    def require_objects(self, option: str) -> None:
        raise UserError(
            f"{option}: needs a model that finds objects, and this is a {self.name} one"
        )


class Boxes(Postprocessing[Detections]):
    name = "detection"
    prediction = Detections
    default_threshold = USUAL_THRESHOLD

    def read_exported(self, found: Arrays, size: Size, classes: Sequence[str]) -> Detections:
        boxes, scores = (found[name].astype(float) for name in ("boxes", "scores"))
        patches = list(map(Patch.of, found["masks"])) if "masks" in found else None
        return Detections(size, classes, boxes, found["labels"], scores, patches)

    def enlarged(self, found: Detections, size: Size) -> Detections:
        return found.resized(size)

    def join_tiles(self, views: Iterable[tuple[Tile, Detections]], size: Size) -> Detections:
        return merge_objects(list(views), size)

    def category_ids(self, record: RunRecord, classes: int) -> Sequence[int]:
        return record.category_ids or range(1, classes + 1)

    def require_objects(self, option: str) -> None:
        pass


class Instances(Boxes):
    name = "instance"

    def most_pixels(self, classes: int) -> int:
        return _MOST_SCORES // COCO_MOST_OBJECTS


class LabelMaps(Postprocessing[Segmentation]):
    name = "semantic"
    prediction = Segmentation

    def read_exported(self, found: Arrays, size: Size, classes: Sequence[str]) -> Segmentation:
        return Segmentation(classes, found["labels"].astype(np.min_scalar_type(len(classes))))

    def most_pixels(self, classes: int) -> int:
        return _MOST_SCORES // classes

    def enlarged(self, found: Segmentation, size: Size) -> Segmentation:
        return Segmentation(found.classes, resized_labels(found.labels, size))

    def join_tiles(self, views: Iterable[tuple[Tile, Segmentation]], size: Size) -> Segmentation:
        return join_labels(views, size)


class Scores(Postprocessing[Classification]):
    name = "classification"
    prediction = Classification

    def read_exported(self, found: Arrays, size: Size, classes: Sequence[str]) -> Classification:
        return Classification(classes, found["scores"])


BY_NAME: dict[str, Postprocessing[Any]] = {
    each.name: each for each in (Boxes(), Instances(), LabelMaps(), Scores())
}
