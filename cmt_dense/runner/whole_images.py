"""Scores a model that was trained with --tile on whole images, as `predict` would see them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dataset import Compose
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper

from cmt_dense.data.mm.load_image import image_of, rule_of
from cmt_dense.errors import UserError
from cmt_dense.inference.model import Forward
from cmt_dense.inference.onnx_model import OnnxFile
from cmt_dense.inference.tiling import Predict, Tiling
from cmt_dense.media.header import Size
from cmt_dense.media.images import read_image
from cmt_dense.tasks import task_of


class _Record:
    """Hides a data set's record from the loader, which would take its lists apart."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values


class TiledScoringHook(Hook):
    """The loader hands over records alone, so that one huge image is in memory at a time.

    `phase` is "val" or "test". `predict` stands in for the model.
    """

    def __init__(self, size: Size, phase: str, predict: Predict | None = None) -> None:
        self.size, self.phase, self.predict = size, phase, predict

    def before_train(self, runner: Any) -> None:
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        dataset = getattr(runner, f"{self.phase}_dataloader").dataset
        dataset.pipeline = Compose([_Record])
        forward = Forward(runner.cfg, model, model.test_step)
        forward.classes, task = tuple(dataset.metainfo["classes"]), forward.task
        tiling = Tiling.like_training(forward, self.size)

        def score(record: dict[str, Any]) -> Any:
            found = tiling.predict(task, self.predict or forward.predict, image_of(record))
            return task.tiled_sample(record, found)

        setattr(runner.model, f"{self.phase}_step", lambda batch: [score(r.values) for r in batch])

    before_test = before_train


class ExportedModelHook(Hook):
    """The file takes the model's place, and is given each image as it lies on the disk."""

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, OnnxFile(path)

    def before_test(self, runner: Any) -> None:
        self.task, self.dataset = task_of(runner.cfg), runner.test_dataloader.dataset
        card, classes = self.file.card, tuple(map(str, self.dataset.metainfo["classes"]))
        if (card.task, card.metainfo["classes"]) != (self.task.name, classes):
            raise UserError(f"{self.path}: was not exported for this run's task and classes")
        runner.cfg.load_from = str(self.path)  # which the report names
        runner.model.test_step = lambda batch: list(map(self._predict, batch["data_samples"]))

    def predict_tiles(self, tiles: Sequence[np.ndarray], scale: object) -> list[Any]:
        """The file scales them by itself."""
        classes = self.file.card.metainfo["classes"]
        return [self.task.read_exported(self.file.run(x), x.shape[1::-1], classes) for x in tiles]

    def _predict(self, sample: Any) -> Any:
        if "sample_idx" in sample:  # a classifier's, whose image may have no file
            image = image_of(self.dataset.get_data_info(sample.sample_idx))
        else:
            image = read_image(
                Path(sample.img_path), tuple(sample.ori_shape[1::-1]), rule_of(self.dataset)
            )
        self.task.fill(sample, {k: torch.from_numpy(v) for k, v in self.file.run(image).items()})
        return sample
