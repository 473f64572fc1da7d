"""Fits the distillation's targets to the data, before the first step."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from mmengine import dist
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from torch import Tensor

from cmt_dense.engine.loop.batches import seed_cpu

_PIXELS = 512 * 128**2  # which give 8,192 places at stride 32
_BATCH = 8
_MOST_PASSES = 8  # over a small set


class FitTargetsHook(Hook):
    """A resumed run has its targets in its checkpoint, and keeps them."""

    def before_train(self, runner: Any) -> None:
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        if model.distillation.is_fitted:
            return
        seed_cpu(runner.seed)
        with torch.no_grad():
            batches = _images(model, runner.train_dataloader)
            model.distillation.fit((images, model.backbone(images)) for images in batches)
        for tensor in model.distillation.state_dict().values():
            dist.broadcast(tensor)  # unlike machines may differ in the signs of the directions


def _images(model: Any, loader: Any) -> Iterator[Tensor]:
    dataset, pixels = loader.dataset, 0
    for _ in range(math.ceil(_MOST_PASSES * len(dataset) / _BATCH)):
        rows = np.random.randint(len(dataset), size=_BATCH).tolist()
        batch = loader.collate_fn([dataset[row] for row in rows])
        images = model.data_preprocessor(batch, True)["inputs"]
        yield images
        if (pixels := pixels + images[:, 0].numel()) >= _PIXELS:
            return
