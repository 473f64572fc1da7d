"""Hooks for reporting on a run."""

import json
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import is_main_process
from mmengine.hooks import Hook, LoggerHook
from mmengine.runner import Runner

from cmt_dense.engine.loop.history import add_evaluation, evaluations, step_history
from cmt_dense.runs.work_dir import METRICS_FILE
from cmt_dense.viz.curves import plot_training
from cmt_dense.writing import write_atomically

PLOT_FILE = "training.png"

_PLOT_EVERY_SECONDS = 120


class ProgressHook(LoggerHook):
    """Logs every `interval` steps, and after `seconds` of silence: CPU steps are slow."""

    def __init__(self, seconds: float = 30, **options: Any) -> None:
        super().__init__(**options)
        self.seconds = seconds
        self._last_line = time.monotonic()

    def every_n_inner_iters(self, batch_idx: int, n: int) -> bool:
        now = time.monotonic()
        due = super().every_n_inner_iters(batch_idx, n) or now - self._last_line >= self.seconds
        if due:
            self._last_line = now
        return due


class MetricsFileHook(Hook):
    """Keeps the latest evaluation's figures in the work directory."""

    def __init__(self) -> None:
        self.latest: dict[str, Any] = {}

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        add_evaluation(runner, metrics or {})
        self.after_test_epoch(runner, metrics)

    def after_test_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        text = json.dumps(metrics or {}, indent=2, default=lambda array: array.tolist())
        self.latest = json.loads(text)  # plain numbers, whatever a metric gave
        if is_main_process():
            write_atomically(Path(runner.work_dir, METRICS_FILE), text + "\n")


class PlotHook(Hook):
    """Plots the history that checkpoints carry, so a resumed run's plot is that of the whole."""

    def __init__(self) -> None:
        self._drawn_at = time.monotonic()
        self._has_news = False

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self._has_news = True
        if time.monotonic() - self._drawn_at > _PLOT_EVERY_SECONDS:
            self.draw(runner)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        self._has_news = True

    def draw(self, runner: Runner) -> None:
        if not (self._has_news and is_main_process()):
            return
        history, scores = step_history(runner), defaultdict(list)
        for step, figures in evaluations(runner).values():
            for name, value in figures.items():
                scores[name].append((step, value))
        losses = {name: values for name, values in history.items() if "loss" in name}
        rates = history.get("base_lr", history.get("lr", np.empty(0)))
        with suppress(OSError):  # a full disk is for the checkpoints to report
            write_atomically(Path(runner.work_dir, PLOT_FILE), plot_training(losses, rates, scores))
        self._drawn_at, self._has_news = time.monotonic(), False
