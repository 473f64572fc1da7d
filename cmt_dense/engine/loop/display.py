"""A progress bar, and one line for each evaluation."""

import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.runner import IterBasedTrainLoop

from cmt_dense.console import progress, say
from cmt_dense.engine.loop.history import evaluations_since_best
from cmt_dense.engine.loop.logs import show_on_console
from cmt_dense.tasks import task_of

_LOSS_WINDOW = 20  # steps
_SECONDS_BETWEEN_READINGS = 1  # reading a loss waits for the GPU


class DisplayHook(Hook):
    """For the first process alone."""

    def __init__(self, has_bar: bool) -> None:
        self._has_bar, self._read_at = has_bar, -math.inf
        self._bar = progress("", 0, "", disable=True)

    def close(self) -> None:
        self._bar.close()

    def before_train(self, runner: Any) -> None:
        images = len(runner.train_dataloader.dataset)
        start = f"Resuming at step {runner.iter:,}" if runner.iter else "Training"
        say(
            f"{start}: {Path(runner.cfg.filename).stem}, {images:,} images, {runner.max_iters:,} "
            f"steps, on {get_device()}. The log is {runner.logger.log_file}"
        )
        self._open("Training", runner.max_iters, "step", initial=runner.iter)

    def after_train_iter(self, runner: Any, *args: Any, **options: Any) -> None:
        if time.monotonic() - self._read_at >= _SECONDS_BETWEEN_READINGS:
            self._read_at = time.monotonic()
            self._bar.set_postfix_str(_state(runner, in_progress=True), refresh=False)
        self._bar.update(runner.iter + 1 - self._bar.n)  # --max-time passes over steps

    def after_val_iter(self, runner: Any, batch_idx: int, *args: Any, **options: Any) -> None:
        done = f"evaluating {batch_idx + 1}/{len(runner.val_dataloader)}"
        self._bar.set_postfix_str(done, refresh=False)
        self._bar.update(0)
        self._read_at = -math.inf

    def after_val_epoch(self, runner: Any, metrics: Mapping[str, Any] | None = None) -> None:
        state, figures = _state(runner), task_of(runner.cfg).summary(metrics or {})
        is_best = evaluations_since_best(runner) == 0
        say("; ".join([state.capitalize(), *figures]) + " (best so far)" * is_best)

    def after_train(self, runner: Any) -> None:
        self.close()

    def before_test(self, runner: Any) -> None:
        self._open("Evaluating", len(runner.test_dataloader), "step")

    def after_test_iter(self, runner: Any, batch_idx: int, *args: Any, **options: Any) -> None:
        self._bar.update()
        if batch_idx + 1 == len(runner.test_dataloader):
            self.close()
            show_on_console(runner.logger, logging.INFO)  # the metrics' tables are the result

    def after_test(self, runner: Any) -> None:
        show_on_console(runner.logger, logging.WARNING)

    def _open(self, title: str, total: int, unit: str, **options: Any) -> None:
        self._bar = progress(title, total, unit, disable=not self._has_bar, **options)


def _state(runner: Any, in_progress: bool = False) -> str:
    if isinstance(runner.train_loop, IterBasedTrainLoop):
        place = f"step {runner.iter + in_progress:,}/{runner.max_iters:,}"
    else:
        place = f"epoch {runner.epoch + in_progress}/{runner.max_epochs}"
    if "train/loss" not in runner.message_hub.log_scalars:
        return place
    return f"{place}, loss {runner.message_hub.get_scalar('train/loss').mean(_LOSS_WINDOW):.3f}"
