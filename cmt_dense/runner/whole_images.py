"""Evaluation loops that predict in tiles or with an ONNX file, not by the model's own step."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.dataset import Compose
from mmengine.model import is_model_wrapper
from mmengine.runner import TestLoop, ValLoop
from torch.utils.data import DataLoader

from cmt_dense.data.mm.load_image import image_of, rule_of
from cmt_dense.inference.base import Model
from cmt_dense.inference.model import Forward
from cmt_dense.media.header import Size
from cmt_dense.media.images import read_image
from cmt_dense.tasks import task_of
from cmt_dense.tasks.base import AnyTask

Step = Callable[[Any], list[Any]]  # from a loader's batch to data samples with predictions


class _OwnStepLoop:
    """A copy of a built loop that calls `step` in place of the model's own step."""

    phase: str
    runner: Any
    evaluator: Any

    def __init__(self, stock: Any, loader: DataLoader, step: Step) -> None:
        vars(self).update(vars(stock))
        self.dataloader = loader
        self.step = step

    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: Any) -> None:
        self.runner.call_hook(f"before_{self.phase}_iter", batch_idx=idx, data_batch=data_batch)
        outputs = self.step(data_batch)
        self.evaluator.process(data_samples=outputs, data_batch=data_batch)
        self.runner.call_hook(
            f"after_{self.phase}_iter", batch_idx=idx, data_batch=data_batch, outputs=outputs
        )


class _ValLoop(_OwnStepLoop, ValLoop):
    phase = "val"


class _TestLoop(_OwnStepLoop, TestLoop):
    phase = "test"


def whole_image_loop(stock: Any, phase: str, tile: Size | None, exported: Model | None) -> Any:
    """Returns a loop that sees each image as `predict` would, in tiles or through an ONNX file."""
    runner = stock.runner
    task = task_of(runner.cfg)
    loader = stock.dataloader
    dataset = loader.dataset
    loop = _ValLoop if phase == "val" else _TestLoop
    if tile is None:
        assert exported is not None
        return loop(stock, loader, partial(_exported_step, task, exported, dataset))

    model = runner.model.module if is_model_wrapper(runner.model) else runner.model
    forward = Forward(runner.cfg, model)
    forward.classes = tuple(dataset.metainfo["classes"])
    tiling = forward.tiling_like_training(tile)
    predict = exported.predict if exported else forward.predict

    def step(records: list[dict[str, Any]]) -> list[Any]:
        (record,) = records
        image = image_of(record)
        sample = task.labelled_sample(record, (image.shape[1], image.shape[0]))
        task.fill(sample, tiling.predict(task, predict, image))
        return [sample]

    # The loader hands over records alone, so that one huge image is in memory at a time.
    dataset.pipeline = Compose([])
    return loop(stock, DataLoader(dataset, sampler=loader.sampler, collate_fn=list), step)


def _exported_step(
    task: AnyTask, exported: Model, dataset: Any, batch: dict[str, Any]
) -> list[Any]:
    """Predicts a batch with an ONNX file, from the original images: it does its own resizing."""
    for sample in batch["data_samples"]:
        if "sample_idx" in sample:  # a classifier's, whose image may have no file
            image = image_of(dataset.get_data_info(sample.sample_idx))
        else:
            size = tuple(sample.ori_shape[1::-1])
            image = read_image(Path(sample.img_path), size, rule_of(dataset))
        task.fill(sample, exported.predict([image])[0])
    return list(batch["data_samples"])
