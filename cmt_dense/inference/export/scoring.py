"""Lets `test` score an exported file, with the run's own data and metrics."""

import json
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook

from cmt_dense.data.datasets.load_image import image_of
from cmt_dense.data.media.images import read_image
from cmt_dense.errors import UserError
from cmt_dense.inference.export.checking import open_session
from cmt_dense.tasks import task_of


class ExportedModelHook(Hook):
    """The file takes the model's place, and is given each image as it lies on the disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.session = open_session(path.read_bytes())
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise UserError(f"{path}: cannot be read as ONNX ({str(error)[:200]})") from error

    def before_test(self, runner: Any) -> None:
        self.task, self.dataset = task_of(runner.cfg), runner.test_dataloader.dataset
        facts = self.session.get_modelmeta().custom_metadata_map
        classes = list(map(str, self.dataset.metainfo["classes"]))
        if (facts.get("task"), json.loads(facts.get("classes", "[]"))) != (self.task.name, classes):
            raise UserError(f"{self.path}: was not exported for this run's task and classes")
        runner.cfg.load_from = str(self.path)  # which the report names
        runner.model.test_step = lambda batch: list(map(self._predict, batch["data_samples"]))

    def _predict(self, sample: Any) -> Any:
        if "sample_idx" in sample:  # a classifier's, whose image may have no file
            image = image_of(self.dataset.get_data_info(sample.sample_idx))
        else:
            image = read_image(Path(sample.img_path), tuple(sample.ori_shape[1::-1]))
        found = map(torch.from_numpy, self.session.run(None, {"image": image}))
        self.task.fill(sample, dict(zip(self.task.outputs, found, strict=True)))
        return sample
