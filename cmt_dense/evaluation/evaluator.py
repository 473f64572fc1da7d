"""Runs a trained model over one split of labelled data, without a Runner."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from mmengine.registry import DATASETS

from cmt_dense.console import progress
from cmt_dense.data.cache import reading_once
from cmt_dense.errors import UserError
from cmt_dense.evaluation.classes import ClassScorer
from cmt_dense.evaluation.objects import ObjectScorer
from cmt_dense.evaluation.scorer import Scorer
from cmt_dense.evaluation.semantic import PixelScorer
from cmt_dense.inference.model import TrainedModel
from cmt_dense.inference.predictor import Predictor
from cmt_dense.media.images import read_image
from cmt_dense.options.commands import ExamineOptions, RunOptions
from cmt_dense.runs.config_tree import tested_dataset
from cmt_dense.runs.run import Run
from cmt_dense.structures import Prediction, Sample
from cmt_dense.tasks.building import in_scope, quietly
from cmt_dense.tasks.data import check_config_data, check_pixels, data_side, set_test_data
from cmt_dense.tasks.data.lineage import seen_among
from cmt_dense.tasks.wiring import use_pixels

SCORERS: dict[str, Callable[[Sequence[str]], Scorer[Any, Any]]] = {
    "detection": ObjectScorer,
    "instance": partial(ObjectScorer, kinds=("segm",)),
    "semantic": PixelScorer,
    "classification": ClassScorer,
}


class Evaluator:
    """A trained model, with the labelled samples that `review` and `compare` run it on."""

    def __init__(self, model: str, options: ExamineOptions, checkpoint: Any = None) -> None:
        run = Run.open(model, checkpoint)
        if run.is_onnx:
            raise UserError(f"{model}: pass the work directory or the .safetensors file instead")
        run.require_data(options.data)
        self.name = model
        self.predictor = Predictor(model, checkpoint, device=options.device)
        assert isinstance(self.predictor.trained, TrainedModel)
        self.trained = self.predictor.trained
        self.classes = self.predictor.classes
        self.task = self.trained.task
        with reading_once():
            self._load(options)

    def __len__(self) -> int:
        return len(self.samples)

    def image(self, index: int) -> np.ndarray:
        sample = self.samples[index]
        return read_image(sample.image, sample.size, self.trained.setup.record.pixels)

    def pairs(self) -> Iterator[tuple[Sample, Prediction]]:
        """Yields each sample with its prediction."""
        with progress("Predicting", len(self), "image") as bar:
            for index, sample in enumerate(self.samples):
                yield sample, self.predictor.predict_scaled(self.names[index], self.image(index))
                bar.update()

    def seconds_for(self, index: int) -> float:
        """Returns the seconds that predicting one image takes, once it has been decoded."""
        image = self.image(index)
        started = time.perf_counter()
        self.predictor.predict_scaled(self.names[index], image)
        return time.perf_counter() - started

    def _load(self, options: ExamineOptions) -> None:
        setup = deepcopy(self.trained.setup)
        setup.notes.clear()
        facts = replace(self.trained.facts, metainfo=self.trained.metainfo)
        set_test_data(
            setup, RunOptions(data=options.data, format=options.format), options.split, facts
        )
        use_pixels(setup.cfg, setup.record.pixels)
        split = data_side(self.task).split_of(setup.cfg, "test")
        if split is None:
            raise UserError(f"{self.name}: reads a stock data set. Pass its folder as --data DIR")
        check_config_data(setup, ["test"])
        check_pixels(setup, ["test"], images=True)
        self.warnings = [note.text for note in setup.notes if note.level >= logging.WARNING]
        with quietly(), in_scope(setup.cfg):
            self.samples: list[Sample] = DATASETS.build(tested_dataset(setup.cfg)).samples()
        self.split = split
        self.files = [sample.image for sample in self.samples]
        folder = f"{split.images.as_posix()}/"
        self.names = [file.as_posix().removeprefix(folder) for file in self.files]
        self.seen = seen_among(self.trained.facts, self.files)  # how many it was trained on
