"""A trained model, ready to run through the pipeline that it was evaluated with."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.registry import DATASETS

from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.data.mm.load_image import LoadImage
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.models.weights import fitting_weights
from cmt_dense.options.commands import ModelOptions
from cmt_dense.options.declaring import StrPath
from cmt_dense.runs.config_tree import datasets_in, dicts_in, tested_dataset, type_name
from cmt_dense.runs.model_file import ModelCard, digest_of_tensors
from cmt_dense.runs.record import Setup
from cmt_dense.runs.run import CheckpointInfo
from cmt_dense.tasks import task_of
from cmt_dense.tasks.base import AnyTask
from cmt_dense.tasks.building import build_model, in_scope, quietly, usable_device
from cmt_dense.tasks.data import require_data
from cmt_dense.tasks.setup import setup_and_checkpoint
from cmt_dense.tasks.wiring import LABEL_READERS, size_heads, use_pixels

Inputs = dict[str, list[Any]]
Scale = tuple[float, float]

_RESIZERS = ("Resize", "FixScaleResize", "FixShapeResize", "ResizeShortestEdge")


class Forward:
    """Images are 8-bit RGB, or the model's own bands. `step` stands in for its `test_step`."""

    classes: tuple[str, ...]
    task: AnyTask

    def __init__(
        self, cfg: Config, model: Any, step: Callable[[Inputs], Any] | None = None
    ) -> None:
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

    def prepare(self, image: np.ndarray, scale: Scale | None = None) -> Inputs:
        """A batch of one image, resized as in evaluation, or else by `scale` on each axis."""
        if scale is not None:  # a side keeps one pixel
            scale = (max(scale[0], 1 / image.shape[1]), max(scale[1], 1 / image.shape[0]))
        if scale not in self._pipelines:
            self._pipelines[scale] = self._pipeline(scale)
        packed = self._pipelines[scale]({"rgb": image, "img_path": None, "img_id": 0})
        return {key: [value] for key, value in packed.items()}

    def blank(self, size: Size) -> Inputs:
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


class Model(ABC):
    task: AnyTask
    setup: Setup
    checkpoint: str
    metainfo: dict[str, Any]
    validated_threshold: float | None

    @cached_property
    def classes(self) -> tuple[str, ...]:
        return tuple(map(str, self.metainfo["classes"]))

    @abstractmethod
    def predict(self, images: Sequence[np.ndarray], scale: Scale | None = None) -> list[Any]:
        """A prediction for each image, at the image's own size. A `scale` makes them tiles."""

    @abstractmethod
    def fingerprint(self) -> object:
        """Its repr changes with anything that changes the predictions."""


class TrainedModel(Forward, Model):
    """`source` is a work directory, a checkpoint in one, a model file, or a config."""

    def __init__(self, source: StrPath, options: ModelOptions, device: str | None = None) -> None:
        setup, self.checkpoint = setup_and_checkpoint(
            source, options.checkpoint, options.cfg_options
        )
        self.setup, self.cfg, self.task = setup, setup.cfg, task_of(setup.cfg)
        self.device = usable_device(device, self.cfg)
        cfg, task, contents = self.cfg, self.task, read_checkpoint(self.checkpoint)
        self.info = info = CheckpointInfo.within(contents, self.checkpoint)
        image_size: Sequence[int] | None = options.size
        self.validated_threshold = info.validated_threshold()
        self.metainfo = dict(info.metainfo or _stock_metainfo(cfg))
        self.recipe = info.file.recipe if info.file else Path(cfg.filename).stem
        if info.setup is not None:  # which --data and --image-size may have changed
            size_heads(cfg, len(self.classes))
            setup.record = info.record.over(setup.record)
            task.restore(setup, info.record)
            if image_size is None and not Path(source).is_dir():
                image_size = task.image_size(info.setup.cfg)
        if image_size is not None and tuple(image_size) != task.image_size(cfg):
            task.set_image_size(cfg, image_size)
        if options.max_objects is not None:
            task.set_max_objects(cfg, options.max_objects)
        use_pixels(cfg, setup.record.pixels)
        super().__init__(cfg, build_model(cfg))
        state = fitting_weights(self.model, contents, self.checkpoint)
        self.model.load_state_dict(self.model.state_dict() | state)
        self.model.to(self.device).eval()
        self.parameter_count = sum(each.numel() for each in self.model.parameters())  # unfused

    def fingerprint(self) -> object:
        tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        return digest_of_tensors(tensors), self.cfg.model, self.test_steps(), self.metainfo

    def card(self) -> ModelCard:
        return ModelCard(self.task.name, self.metainfo, self.validated_threshold, self.setup.record)

    def training_set(self) -> Any:
        """None if its files are gone."""
        with suppress(UserError, OSError, LookupError, AttributeError):
            require_data(self.setup, ["train"])
            with quietly(logging.WARNING), in_scope(self.cfg):
                settings = deepcopy(self.cfg.train_dataloader.dataset)
                for dataset in datasets_in(settings):
                    dataset.pop("windows", None)  # which would write into the run
                return DATASETS.build(settings)
        return None


def _stock_metainfo(cfg: Config) -> Mapping[str, Any]:
    """For a checkpoint that does not name its classes."""
    if cfg.get("published_weights"):
        from cmt_dense.data.mm.classes import imagenet_names

        return {"classes": imagenet_names()}
    for dataset in datasets_in(cfg.test_dataloader):
        with in_scope(cfg):
            stock = getattr(DATASETS.get(dataset["type"]), "METAINFO", {})
        if (metainfo := {**stock, **(dataset.get("metainfo") or {})}).get("classes"):
            return metainfo
    count = next((part["num_classes"] for part in dicts_in(cfg.model) if "num_classes" in part), 0)
    return {"classes": [str(label) for label in range(count)]}
