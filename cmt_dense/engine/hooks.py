"""Hooks for reporting on a run."""

import json
import time
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import Hook, LoggerHook
from mmengine.runner import Runner

METRICS_FILE = "metrics.json"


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

    latest: dict[str, Any] | None = None

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        self.latest = metrics
        if is_main_process():
            text = json.dumps(metrics, indent=2, default=lambda array: array.tolist())
            Path(runner.work_dir, METRICS_FILE).write_text(text + "\n")

    def after_test_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        self.after_val_epoch(runner, metrics)
