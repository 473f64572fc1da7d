"""A trained model, ready to run, with the pipeline that it was evaluated through."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import DATASETS

from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.engine.options.data import require_data
from cmt_dense.engine.options.devices import usable_device
from cmt_dense.engine.options.setup import setup_and_checkpoint
from cmt_dense.errors import UserError
from cmt_dense.flags.declaring import StrPath
from cmt_dense.flags.shared import ModelOptions
from cmt_dense.inference.model import Model
from cmt_dense.models.weights import fitting_weights
from cmt_dense.runs.checkpoint_info import CheckpointInfo
from cmt_dense.runs.config_tree import datasets_in, dicts_in
from cmt_dense.runs.model_card import ModelCard
from cmt_dense.runs.model_file import digest_of_tensors
from cmt_dense.tasks import task_of
from cmt_dense.tasks.bands import use_pixels
from cmt_dense.tasks.building import build_model, in_scope, quietly
from cmt_dense.tasks.forward import Forward
from cmt_dense.tasks.wiring import size_heads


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
        from cmt_dense.data.datasets.classes import imagenet_names

        return {"classes": imagenet_names()}
    for dataset in datasets_in(cfg.test_dataloader):
        with in_scope(cfg):
            stock = getattr(DATASETS.get(dataset["type"]), "METAINFO", {})
        if (metainfo := {**stock, **(dataset.get("metainfo") or {})}).get("classes"):
            return metainfo
    count = next((part["num_classes"] for part in dicts_in(cfg.model) if "num_classes" in part), 0)
    return {"classes": [str(label) for label in range(count)]}
