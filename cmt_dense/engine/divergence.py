"""Stops a run whose numbers are no longer finite, before they reach a checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn


class Diverged(Exception):
    """The message says what was not finite. The loop adds where, and what to do."""


class LossWatch:
    def __init__(self, optimizer: Any) -> None:
        # In float16 an overflow now and then is normal, and the scaler skips that step.
        self._allowed = 10 if hasattr(optimizer, "loss_scaler") else 0
        self._in_a_row = 0

    def check(self, logged: Mapping[str, Any], batch: Any) -> None:
        if math.isfinite(logged["loss"].item() if "loss" in logged else 0):
            self._in_a_row = 0
            return
        self._in_a_row += 1
        if self._in_a_row > self._allowed:
            values = {name: value.item() for name, value in logged.items()}
            spoiled = [f"{name} is {x}" for name, x in values.items() if not math.isfinite(x)]
            samples = batch.get("data_samples", ()) if isinstance(batch, Mapping) else ()
            images = ", ".join(str(sample.get("img_path")) for sample in samples)
            raise Diverged(f"{', '.join(spoiled)}, on {images or 'this batch'}")


def require_finite(model: nn.Module) -> None:
    """A bad gradient spoils the weights one step before the loss shows it."""
    statistics = ((name, b) for name, b in model.named_buffers() if ".running_" in name)
    for name, tensor in (*model.named_parameters(), *statistics):
        if not tensor.isfinite().all():
            raise Diverged(f"{name} holds NaN or infinity")
