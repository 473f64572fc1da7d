"""Loads a trained model, and runs images through the pipeline that it was evaluated with."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.registry import DATASETS

from cmt_dense.data.mm.load_image import LoadImage
from cmt_dense.errors import UserError
from cmt_dense.inference.base import Model, Scale
from cmt_dense.inference.tiling import OVERLAP, Tiling
from cmt_dense.media.header import Size
from cmt_dense.models.backbone import compile_backbones, fuse_backbones
from cmt_dense.models.weights import fitting_weights
from cmt_dense.options.commands import ConfigOptions, PredictorOptions
from cmt_dense.options.declaring import StrPath
from cmt_dense.runs.config_tree import datasets_in, dicts_in, tested_dataset, type_name
from cmt_dense.runs.model_file import digest_of_tensors
from cmt_dense.runs.record import Facts, Setup
from cmt_dense.runs.run import Run
from cmt_dense.structures import Identities
from cmt_dense.tasks import task_named, task_of
from cmt_dense.tasks.base import AnyTask
from cmt_dense.tasks.building import build_model, in_scope, own_metainfo, quietly, usable_device
from cmt_dense.tasks.image_size import typical_size
from cmt_dense.tasks.setup import fit_to_weights, load_for_inference, require_data
from cmt_dense.tasks.wiring import LABEL_READERS, size_heads, use_pixels

Inputs = dict[str, list[Any]]

_RESIZERS = ("Resize", "FixScaleResize", "FixShapeResize", "ResizeShortestEdge")
_LEAST_INPUT = 32  # pixels on a side, as the model sees a tile
_LONGEST_SIDE = 2**15  # twice that of the largest square image that can be read


class Forward:
    """Passes images, of 8-bit RGB or the model's own bands, through a test pipeline and a model."""

    classes: tuple[str, ...]
    task: AnyTask

    def __init__(self, cfg: Config, model: Any) -> None:
        self.cfg = cfg
        self.task = task_of(cfg)
        self.model = model
        self._pipelines: dict[Scale | None, Compose] = {}

    def predict(self, images: Sequence[np.ndarray], scale: Scale | None = None) -> list[Any]:
        """Returns a prediction for each image. With a `scale`, they are tiles, resized by it."""
        by_shape: dict[Any, dict[int, dict[str, Any]]] = defaultdict(dict)
        for row, image in enumerate(images):
            packed = {key: values[0] for key, values in self.prepare(image, scale).items()}
            self.task.limit_memory(self.cfg, len(self.classes), packed)
            by_shape[self.task.batch_key(packed)][row] = packed
        found: list[Any] = [None] * len(images)
        for group in by_shape.values():
            batch = {key: [each[key] for each in group.values()] for key in packed}
            with torch.no_grad():
                samples = self.model.test_step(batch)
            for row, sample in zip(group, samples, strict=True):
                size = (images[row].shape[1], images[row].shape[0])
                found[row] = self.task.read(sample, size, self.classes, self.model, bool(scale))
        return found

    def prepare(self, image: np.ndarray, scale: Scale | None = None) -> Inputs:
        """Returns a batch of one image, resized as in evaluation, or by `scale` on each axis."""
        if scale is not None:  # each side keeps at least one pixel
            scale = (max(scale[0], 1 / image.shape[1]), max(scale[1], 1 / image.shape[0]))
        if scale not in self._pipelines:
            self._pipelines[scale] = self._pipeline(scale)
        packed = self._pipelines[scale]({"rgb": image, "img_path": None, "img_id": 0})
        return {key: [value] for key, value in packed.items()}

    def blank(self, size: Size) -> Inputs:
        """Returns the batch for a black image of this size, to show how the pipeline resizes it."""
        channels = self.cfg.model.get("backbone", {}).get("in_channels", 3)
        return self.prepare(np.zeros((size[1], size[0], channels), np.uint8))

    def tiling_like_training(self, size: Size) -> Tiling:
        """Returns a tiling with tiles of `size`, scaled as a training image of that size was."""
        x, y = self.blank(size)["data_samples"][0].get("scale_factor", (1, 1))
        return Tiling(size, (float(x), float(y)), OVERLAP)

    def test_steps(self) -> list[Any]:
        """Returns the steps of the test pipeline, without those that read labels."""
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


class TrainedModel(Forward, Model):
    """A run's model in PyTorch, with its weights loaded."""

    task: AnyTask

    def __init__(self, run: Run, options: ConfigOptions, device: str | None = None) -> None:
        setup, run = load_for_inference(run, options)
        self.setup = setup
        cfg = setup.cfg
        self.device = usable_device(device, cfg)
        contents = run.take_weights()
        self.facts = run.facts
        self.metainfo = dict(self.facts.metainfo or _stock_metainfo(cfg))
        self.metainfo["classes"] = task_of(cfg).predicted_classes(cfg, self.metainfo["classes"])
        self.recipe = self.facts.recipe if self.facts.is_exported else Path(cfg.filename).stem
        if self.facts.cfg is not None:  # --data may have changed the classes
            size_heads(cfg, len(self.classes))
            setup.record = self.facts.record.over(setup.record)
        fit_to_weights(setup, run, options)
        use_pixels(cfg, setup.record.pixels)
        self.record = setup.record
        super().__init__(cfg, build_model(cfg))
        state = fitting_weights(self.model, contents, self.checkpoint)
        self.model.load_state_dict(self.model.state_dict() | state)
        self.model.to(self.device).eval()
        self.counted_from = self.threshold  # no object of this score is left out for lack of room
        # Counted now, since fusing the backbone changes it.
        self.parameter_count = sum(each.numel() for each in self.model.parameters())

    def predict(self, images: Sequence[np.ndarray], scale: Scale | None = None) -> list[Any]:
        once = partial(super().predict, images, scale)
        if self.setup.record.max_objects or self.counted_from is None:
            return once()
        return self.task.predict_all(self.cfg, self.model, once, self.counted_from)

    def fingerprint(self) -> object:
        tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        settings = self.cfg.model, self.test_steps(), self.metainfo
        return digest_of_tensors(tensors), *settings, self.counted_from

    def exported_facts(self) -> Facts:
        """Returns the facts to store about this model in an exported file."""
        return replace(
            self.facts,
            task=self.task.name,
            metainfo=self.metainfo,
            record=self.setup.record,
            recipe=self.recipe,
        )

    def training_set(self) -> Any:
        """Builds the run's training data set, or returns None if its files are gone."""
        with suppress(UserError, OSError, LookupError, AttributeError):
            require_data(self.setup, ["train"])
            with quietly(logging.WARNING), in_scope(self.cfg):
                settings = deepcopy(self.cfg.train_dataloader.dataset)
                for dataset in datasets_in(settings):
                    dataset.pop("windows", None)  # building them would write into the run
                return DATASETS.build(settings)
        return None


def _stock_metainfo(cfg: Config) -> Mapping[str, Any]:
    """Returns the classes that the config implies, for a checkpoint that does not name its own."""
    if cfg.get("published_weights"):
        from cmt_dense.data.mm.classes import imagenet_names

        return {"classes": imagenet_names()}
    for dataset in datasets_in(cfg.test_dataloader):
        stock = own_metainfo(cfg, dataset)
        if (metainfo := {**stock, **(dataset.get("metainfo") or {})}).get("classes"):
            return metainfo
    count = next((part["num_classes"] for part in dicts_in(cfg.model) if "num_classes" in part), 0)
    return {"classes": [str(label) for label in range(count)]}


def _tiling_for(
    trained: TrainedModel, size: Size | None, scale: float | None, overlap: float
) -> Tiling:
    """Returns a model's tiling, by default at a typical training image's size and scale."""
    trained.task.require_any_size("--tile")
    if scale is not None and not 0 < scale <= 64:
        raise UserError(f"--scale {scale}: must be above 0, and at most 64")
    typical = trained.setup.record.typical_image
    if typical is None and (dataset := trained.training_set()):  # stock scripts record no size
        typical = typical_size(dataset)
    if typical is not None:
        factors = trained.tiling_like_training(typical).scale
        seen = np.multiply(typical, factors)
    elif scale is not None:
        seen = trained.task.image_size(trained.cfg) or (512, 512)
    else:
        raise UserError(
            f"{trained.checkpoint}: does not record the size of its training images, and they "
            "are not here. Pass --scale F, the factor by which training resized them"
        )
    x, y = (scale, scale) if scale else map(float, factors)
    if scale is not None and max(seen) / scale > _LONGEST_SIDE and size is None:
        raise UserError(
            f"--scale {scale}: is so small that one tile would be {max(seen) / scale:,.0f} "
            "pixels across. It is the factor by which a tile is resized, such as 0.5"
        )
    size = size or (round(seen[0] / x), round(seen[1] / y))
    if min(size[0] * x, size[1] * y) < _LEAST_INPUT:
        raise UserError(f"--tile: must be {math.ceil(_LEAST_INPUT / min(x, y))} pixels or more")
    return Tiling(size, (x, y), overlap)


def load_for_prediction(source: StrPath, options: PredictorOptions) -> tuple[Model, Tiling | None]:
    trained = TrainedModel(Run.open(source, options.checkpoint), options, options.device)
    if options.threshold is not None:
        trained.counted_from = options.threshold
    fuse_backbones(trained.model)
    if options.compile:
        compile_backbones(trained.model)
    tile: Any = bool(trained.record.tile) if options.tile is None else options.tile
    if options.scale is not None and not tile:
        raise UserError("--scale resizes tiles, so it needs --tile. Or pass --image-size")
    size = (tile[0], tile[-1]) if isinstance(tile, list) else None
    return trained, _tiling_for(trained, size, options.scale, options.overlap) if tile else None


def identify(trained: Model, files: Sequence[Path], data: Path | None) -> Identities:
    """Returns the ids that the labels of `data`, or of the model's own run, give to `files`."""
    from cmt_dense.tasks.data import data_side

    task = task_named(trained.task.name)
    assert task is not None
    setup = trained.setup if isinstance(trained, TrainedModel) else Setup(Config(), trained.record)
    return data_side(task).identify(setup, trained.classes, files, data)
