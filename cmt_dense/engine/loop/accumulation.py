"""Takes one optimizer step on a batch that passes through the model in parts."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapper
from torch import Tensor


def train_step_in_parts(
    model: Any, batch: Mapping[str, Any], optimizer: OptimWrapper, parts: int
) -> dict[str, Tensor]:
    """As `model.train_step`. A part counts by its images, and gradients are exchanged once.

    mmengine's own accumulation joins batches instead, which shifts a schedule counted in steps.
    """
    module = model.module if is_model_wrapper(model) else model
    size = len(batch["data_samples"])
    logged: dict[str, Any] = defaultdict(float)
    for rows in np.array_split(np.arange(size), min(parts, size)):
        part = {key: values[rows[0] : rows[-1] + 1] for key, values in batch.items()}
        is_last, share = rows[-1] == size - 1, len(rows) / size
        with nullcontext() if is_last or module is model else model.no_sync():
            with optimizer.optim_context(model):
                losses = model._run_forward(module.data_preprocessor(part, True), mode="loss")
            loss, values = module.parse_losses(losses)
            optimizer.backward(share * loss)
        for name, value in values.items():
            logged[name] += share * value.detach()
    optimizer.step()
    optimizer.zero_grad()
    return dict(logged)
