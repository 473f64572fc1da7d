"""Stops a run whose numbers are no longer finite, before they reach a checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from cmt_dense.compat.unread_scalars import floats_of

_MOST_UNREAD_STEPS = 20


class Diverged(Exception):
    """The message says what was not finite. The loop adds what to do."""

    def __init__(self, message: str, where: str | None = None) -> None:
        super().__init__(message)
        self.where = where  # if that is not where the run now is


class LossWatch:
    """Reading a loss waits for the GPU, so there it reads those of many steps at once."""

    def __init__(self, optimizer: Any) -> None:
        # In float16 an overflow now and then is normal, and the scaler skips that step.
        self._allowed = 10 if hasattr(optimizer, "loss_scaler") else 0
        self._in_a_row = 0
        self._unread: list[tuple[dict[str, Tensor], str, str]] = []

    def add(self, logged: Mapping[str, Any], batch: Any, where: str) -> None:
        if "loss" not in logged:
            return
        samples = batch.get("data_samples", ()) if isinstance(batch, Mapping) else ()
        images = ", ".join(str(x.get("img_path")) for x in samples if not isinstance(x, Tensor))
        values = {name: x.detach() for name, x in logged.items() if isinstance(x, Tensor)}
        self._unread.append((values, images, where))
        if values["loss"].is_cpu or len(self._unread) >= _MOST_UNREAD_STEPS:
            self.check()

    def check(self) -> None:
        steps, self._unread = self._unread, []
        losses = floats_of([values["loss"] for values, _, _ in steps])
        for loss, (values, images, where) in zip(losses, steps, strict=True):
            self._in_a_row = 0 if math.isfinite(loss) else self._in_a_row + 1
            if self._in_a_row > self._allowed:
                read = zip(values, floats_of(list(values.values())), strict=True)
                spoiled = [f"{name} is {x}" for name, x in read if not math.isfinite(x)]
                raise Diverged(f"{', '.join(spoiled)}, on {images or 'this batch'}", where)


def require_finite(model: nn.Module) -> None:
    """A bad gradient spoils the weights one step before the loss shows it."""
    statistics = ((name, b) for name, b in model.named_buffers() if ".running_" in name)
    for name, tensor in (*model.named_parameters(), *statistics):
        if not tensor.isfinite().all():
            raise Diverged(f"{name} holds NaN or infinity")
