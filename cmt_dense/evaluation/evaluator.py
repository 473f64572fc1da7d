"""Runs a trained model over one split of labelled data."""

import logging
import time
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.registry import DATASETS

from cmt_dense.console import progress
from cmt_dense.data.cache import reading_once
from cmt_dense.data.mm.load_image import image_of
from cmt_dense.data.splitting import HoldoutOptions
from cmt_dense.errors import UserError
from cmt_dense.inference.model import TrainedModel
from cmt_dense.inference.predictor import Predictor
from cmt_dense.options.commands import ExamineOptions, RunOptions
from cmt_dense.runs.config_tree import tested_dataset
from cmt_dense.runs.model_file import require_data_for
from cmt_dense.structures import Prediction
from cmt_dense.tasks.building import in_scope, quietly
from cmt_dense.tasks.data import check_config_data, check_pixels, set_data
from cmt_dense.tasks.lineage import seen_among
from cmt_dense.tasks.wiring import use_pixels


class Evaluator:
    def __init__(self, model: str, options: ExamineOptions, checkpoint: Any = None) -> None:
        if Path(model).suffix.lower() == ".onnx":
            raise UserError(f"{model}: pass the work directory or the .safetensors file instead")
        require_data_for(model, options.data)
        self.name, self.predictor = model, Predictor(model, checkpoint, device=options.device)
        assert isinstance(self.predictor.trained, TrainedModel)
        self.trained, self.classes = self.predictor.trained, self.predictor.classes
        self.task = self.trained.task
        with reading_once():
            self._load(options)

    def __len__(self) -> int:
        return len(self._dataset)

    def record(self, index: int) -> dict[str, Any]:
        return self._dataset.get_data_info(index)

    def image(self, index: int) -> np.ndarray:
        return image_of(self.record(index))

    def pairs(self) -> Iterator[tuple[Any, Prediction]]:
        """Each image's labels and prediction."""
        with progress("Predicting", len(self), "image") as bar:
            for index, name in enumerate(self.names):
                found = self.predictor.predict_scaled(name, self.image(index))
                yield self.task.judge.truth_in(self.record(index), self.classes), found
                bar.update()

    def seconds_for(self, index: int) -> float:
        """From the decoded image to its prediction."""
        image, started = self.image(index), time.perf_counter()
        self.predictor.predict_scaled(self.names[index], image)
        return time.perf_counter() - started

    def _load(self, options: ExamineOptions) -> None:
        setup = deepcopy(self.trained.setup)
        setup.notes.clear()
        reading = RunOptions(data=options.data, format=options.format)
        holdout = HoldoutOptions(recorded=setup.record.holdouts)
        splits, flag = {"test": options.split or "val"}, "--split" if options.split else None
        set_data(setup, reading, splits, holdout, self.trained.metainfo, needs_data=flag)
        use_pixels(setup.cfg, setup.record.pixels)
        if (split := self.task.split_of(setup.cfg, "test")) is None:
            raise UserError(f"{self.name}: reads a stock data set. Pass its folder as --data DIR")
        check_config_data(setup, ["test"])
        check_pixels(setup, ["test"], images=True)
        self.warnings = [note.text for note in setup.notes if note.level >= logging.WARNING]
        with quietly(), in_scope(setup.cfg):
            self._dataset = DATASETS.build(tested_dataset(setup.cfg))
        self.split = split
        self.files = [Path(self.record(index)["img_path"]) for index in range(len(self))]
        self.names = [
            file.as_posix().removeprefix(f"{split.images.as_posix()}/") for file in self.files
        ]
        self.seen = seen_among(self.trained.info, self.files)  # how many it was trained on
