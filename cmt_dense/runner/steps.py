"""Helpers for a training step: gradient accumulation, divergence checks and malloc tuning."""

import ctypes
import math
import platform
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapper
from torch import Tensor, nn

from cmt_dense.compat.devices import floats_of

_MOST_UNREAD_STEPS = 20

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # the names of mallopt's settings
_MOST_KEPT_BYTES = 2**30
_LARGEST_ON_HEAP = 2**25  # what glibc would reach by itself, had nothing been set


def train_step_in_parts(
    model: Any,
    batch: Mapping[str, Any],
    optimizer: OptimWrapper,
    parts: int,
    devices: Mapping[int, float],
    seed: Callable[[int], None],
) -> dict[str, Tensor]:
    """Does what `model.train_step` does, but passes the batch through the model in `parts`.

    The batch holds equally many images for each of `devices`, which gives their weights. `seed` is
    called with each later device as its images begin. Processes exchange gradients only once.

    mmengine's own accumulation joins batches instead, which shifts a schedule counted in steps.
    """
    module = model.module if is_model_wrapper(model) else model
    size = len(batch["data_samples"])
    each = size // len(devices)
    weights = np.repeat(list(devices.values()), each) / each
    logged: dict[str, Any] = defaultdict(float)
    for rows in np.array_split(np.arange(size), min(parts, size)):
        if rows[0] and not rows[0] % each:
            seed(list(devices)[rows[0] // each])
        part = {key: values[rows[0] : rows[-1] + 1] for key, values in batch.items()}
        is_last = rows[-1] == size - 1
        share = float(weights[rows].sum())
        with nullcontext() if is_last or module is model else model.no_sync():
            with optimizer.optim_context(model):
                losses = model._run_forward(module.data_preprocessor(part, True), mode="loss")
            loss, values = module.parse_losses(losses)
            optimizer.backward(share * loss)
        for name, value in values.items():
            logged[name] += share / sum(devices.values()) * value.detach()
    optimizer.step()
    optimizer.zero_grad()
    return dict(logged)


class Diverged(Exception):
    """Raised when a loss or weight is not finite. The message says which; the loop adds advice."""

    def __init__(self, message: str, where: str | None = None) -> None:
        super().__init__(message)
        self.where = where  # the step that diverged, if the run has moved on since


class LossWatch:
    """Raises `Diverged` if the loss stops being finite.

    Reading a loss waits for the GPU, so on a GPU it reads the losses of many steps at once.
    """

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
        steps = self._unread
        self._unread = []
        losses = floats_of([values["loss"] for values, _, _ in steps])
        for loss, (values, images, where) in zip(losses, steps, strict=True):
            self._in_a_row = 0 if math.isfinite(loss) else self._in_a_row + 1
            if self._in_a_row > self._allowed:
                read = zip(values, floats_of(list(values.values())), strict=True)
                spoiled = [f"{name} is {x}" for name, x in read if not math.isfinite(x)]
                raise Diverged(f"{', '.join(spoiled)}, on {images or 'this batch'}", where)


def require_finite(model: nn.Module) -> None:
    """Raises `Diverged` if a weight or a running statistic is not finite.

    A bad gradient spoils the weights one step before the loss shows it.
    """
    statistics = ((name, b) for name, b in model.named_buffers() if ".running_" in name)
    for name, tensor in (*model.named_parameters(), *statistics):
        if not tensor.isfinite().all():
            raise Diverged(f"{name} holds NaN or infinity")


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Makes glibc keep freed memory for reuse while the block runs.

    Otherwise it returns a step's feature maps to the system, and the next step faults in every page
    again.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
    libc.mallopt(_TRIM_THRESHOLD, _MOST_KEPT_BYTES)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_ON_HEAP)
        libc.malloc_trim(0)
