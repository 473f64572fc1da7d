"""Lets `test` score an exported file, with the run's own data and metrics."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook

from cmt_dense.data.datasets.load_image import image_of, rule_of
from cmt_dense.data.media.images import read_image
from cmt_dense.errors import UserError
from cmt_dense.runs.onnx_file import OnnxFile
from cmt_dense.tasks import task_of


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
