"""Passes images through a config's test pipeline and its model."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose

from cmt_dense.data.datasets.load_image import LoadImage
from cmt_dense.data.media.header import Size
from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import tested_dataset, type_name
from cmt_dense.tasks import task_of
from cmt_dense.tasks.base import AnyTask
from cmt_dense.tasks.building import in_scope
from cmt_dense.tasks.wiring import LABEL_READERS

Batch = dict[str, list[Any]]
Scale = tuple[float, float]

_RESIZERS = ("Resize", "FixScaleResize", "FixShapeResize", "ResizeShortestEdge")


class Forward:
    """Images are 8-bit RGB, or the model's own bands. `step` stands in for its `test_step`."""

    classes: tuple[str, ...]
    task: AnyTask

    def __init__(self, cfg: Config, model: Any, step: Callable[[Batch], Any] | None = None) -> None:
        self.cfg, self.task, self.model, self._step = cfg, task_of(cfg), model, step
        self._pipelines: dict[Scale | None, Compose] = {}

    def predict(self, images: Sequence[np.ndarray], scale: Scale | None = None) -> list[Any]:
        """A `scale` makes them tiles."""
        by_shape: dict[Any, dict[int, dict[str, Any]]] = defaultdict(dict)
        for row, image in enumerate(images):
            packed = {key: values[0] for key, values in self.prepare(image, scale).items()}
            self.task.limit_memory(self.cfg, len(self.classes), packed)
            by_shape[self.task.batch_key(packed)][row] = packed
        found: list[Any] = [None] * len(images)
        for group in by_shape.values():
            batch = {key: [each[key] for each in group.values()] for key in packed}
            with torch.no_grad():
                samples = (self._step or self.model.test_step)(batch)
            for row, sample in zip(group, samples, strict=True):
                size = (images[row].shape[1], images[row].shape[0])
                found[row] = self.task.read(sample, size, self.classes, self.model, bool(scale))
        return found

    def prepare(self, image: np.ndarray, scale: Scale | None = None) -> Batch:
        """A batch of one image, resized as in evaluation, or else by `scale` on each axis."""
        if scale is not None:  # a side keeps one pixel
            scale = (max(scale[0], 1 / image.shape[1]), max(scale[1], 1 / image.shape[0]))
        if scale not in self._pipelines:
            self._pipelines[scale] = self._pipeline(scale)
        packed = self._pipelines[scale]({"rgb": image, "img_path": None, "img_id": 0})
        return {key: [value] for key, value in packed.items()}

    def blank(self, size: Size) -> Batch:
        """`prepare` of an image of this size, to see what becomes of it."""
        channels = self.cfg.model.get("backbone", {}).get("in_channels", 3)
        return self.prepare(np.zeros((size[1], size[0], channels), np.uint8))

    def test_steps(self) -> list[Any]:
        """Of the test pipeline, without those that read labels."""
        steps = deepcopy(tested_dataset(self.cfg)["pipeline"])
        steps = [s for s in steps if type_name(s) not in LABEL_READERS]
        if type_name(steps[0]) != "LoadImageFromFile":
            raise UserError(f"{self.cfg.filename}: its test pipeline does not load image files")
        return steps

    def _pipeline(self, scale: Scale | None) -> Compose:
        steps = self.test_steps()
        load = LoadImage(steps.pop(0).get("to_float32", False))
        if scale is not None:
            stock: Any = next((step for step in steps if type_name(step) in _RESIZERS), {})
            kept = {key: stock[key] for key in ("backend", "interpolation") if key in stock}
            steps = [step for step in steps if step is not stock]
            steps.insert(0, {"type": "Resize", "scale_factor": scale, **kept})
        with in_scope(self.cfg):
            return Compose([load, *steps])
