"""Hooks that report on a run: its history, its progress bar, metrics.json and its plot."""

import json
import logging
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.device import get_device
from mmengine.dist import is_main_process
from mmengine.hooks import Hook, LoggerHook
from mmengine.runner import IterBasedTrainLoop, Runner

from cmt_dense.console import FILE_ONLY, progress, say
from cmt_dense.files import OutputFolder, write_atomically
from cmt_dense.run_files import METRICS_FILE, PLOT_FILE
from cmt_dense.runner.logs import show_on_console
from cmt_dense.tasks import task_of
from cmt_dense.viz.plots import plot_training

_EVALUATIONS = "evaluations"
_PLOT_EVERY_SECONDS = 120

_TIMED_SECONDS = 20
_UNITS = {"days": 86_400, "hours": 3_600, "minutes": 60}
_LOSS_WINDOW = 20  # steps
_SECONDS_BETWEEN_READINGS = 1  # reading a loss waits for the GPU


def evaluations(runner: Any) -> dict[int, tuple[int, dict[str, float]]]:
    """Returns the evaluations so far, as {schedule's step: (steps really taken, scores)}."""
    return runner.message_hub.get_info(_EVALUATIONS, {})


def add_evaluation(runner: Any, metrics: Mapping[str, Any]) -> None:
    figures = task_of(runner.cfg).figures_in(metrics)
    names = [each.key for each in figures if each.said] or list(metrics)[:4]
    scores = {name: float(metrics[name]) for name in names if np.isscalar(metrics[name])}
    taken = len(step_history(runner).get("loss", ()))
    runner.message_hub.update_info(
        _EVALUATIONS, {**evaluations(runner), runner.iter: (taken, scores)}
    )


def _headline(runner: Any) -> tuple[list[float], int]:
    """Returns each evaluation's value of the metric that picks best.pth, and its printed digits.

    The list is empty if the evaluations lack that metric.
    """
    rows = [scores for _, scores in sorted(evaluations(runner).values(), key=lambda row: row[0])]
    figures = task_of(runner.cfg).figures_in(rows[-1]) if rows else []
    if not figures:
        return [], 0
    return [scores.get(figures[0].key, -math.inf) for scores in rows], figures[0].digits


def better_earlier_score(runner: Any) -> str | None:
    """Returns the best score as it was printed, unless the last one was printed the same."""
    scores, digits = _headline(runner)
    if not scores:
        return None
    best, last = (f"{score:.{digits}f}" for score in (max(scores), scores[-1]))
    return best if max(scores) > scores[-1] and best != last else None


def evaluations_since_best(runner: Any) -> int | None:
    scores, _ = _headline(runner)
    return len(scores) - 1 - scores.index(max(scores)) if scores else None


def step_history(runner: Any) -> dict[str, np.ndarray]:
    scalars = runner.message_hub.log_scalars.items()
    return {k.removeprefix("train/"): v.data[0] for k, v in scalars if k.startswith("train/")}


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

    def __init__(self, is_test: bool = False) -> None:
        self.latest: dict[str, Any] = {}
        self._is_test = is_test  # a test's folder may hold a user's own files

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        add_evaluation(runner, metrics or {})
        self.after_test_epoch(runner, metrics)

    def after_test_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        text = json.dumps(metrics or {}, indent=2, default=lambda array: array.tolist())
        self.latest = json.loads(text)  # plain numbers, whatever a metric gave
        if not is_main_process():
            return
        if self._is_test:
            OutputFolder(runner.work_dir, "--work-dir").write(METRICS_FILE, text + "\n")
        else:
            write_atomically(Path(runner.work_dir, METRICS_FILE), text + "\n")


class PlotHook(Hook):
    """Plots the training history. Checkpoints carry it, so a resumed run plots all of it."""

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
        history = step_history(runner)
        scores = defaultdict(list)
        for step, figures in evaluations(runner).values():
            for name, value in figures.items():
                scores[name].append((step, value))
        losses = {name: values for name, values in history.items() if "loss" in name}
        rates = history.get("base_lr", history.get("lr", np.empty(0)))
        with suppress(OSError):  # a full disk is for the checkpoints to report
            write_atomically(Path(runner.work_dir, PLOT_FILE), plot_training(losses, rates, scores))
        self._drawn_at = time.monotonic()
        self._has_news = False


class DisplayHook(Hook):
    """Shows the progress bar and each evaluation's result. Only the first process has one."""

    def __init__(self, has_bar: bool) -> None:
        self._has_bar = has_bar
        self._read_at = -math.inf
        self._step_ends: list[float] | None = None  # until the run's time has been estimated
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
        self._step_ends = None if getattr(runner.train_loop, "budget", None) else []

    def after_train_iter(self, runner: Any, *args: Any, **options: Any) -> None:
        if time.monotonic() - self._read_at >= _SECONDS_BETWEEN_READINGS:
            self._read_at = time.monotonic()
            self._bar.set_postfix_str(_status_text(runner, in_progress=True), refresh=False)
        self._bar.update(runner.iter + 1 - self._bar.n)  # --max-time may skip steps
        if self._step_ends is not None:
            self._step_ends.append(time.monotonic())
            if text := describe_pace(self._step_ends, runner.max_iters - runner.iter - 1):
                runner.logger.info(text, extra=FILE_ONLY)
                say(text)
                self._step_ends = None

    def after_val_iter(self, runner: Any, batch_idx: int, *args: Any, **options: Any) -> None:
        done = f"evaluating {batch_idx + 1}/{len(runner.val_dataloader)}"
        self._bar.set_postfix_str(done, refresh=False)
        self._bar.update(0)
        self._read_at = -math.inf

    def after_val_epoch(self, runner: Any, metrics: Mapping[str, Any] | None = None) -> None:
        state = _status_text(runner)
        figures = task_of(runner.cfg).summary(metrics or {})
        is_best = evaluations_since_best(runner) == 0
        suffix = " (best so far)" if is_best else ""
        say("; ".join([state.capitalize(), *figures]) + suffix)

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


def describe_pace(step_ends: Sequence[float], steps_left: int) -> str | None:
    """Estimates the rest of a run, once enough steps have ended, at these times in seconds."""
    # The first steps fill caches and start workers, so only the later half counts.
    timed = step_ends[len(step_ends) // 2 :]
    if not steps_left or len(timed) < 2 or step_ends[-1] - step_ends[0] < _TIMED_SECONDS:
        return None
    pace = (timed[-1] - timed[0]) / (len(timed) - 1)
    seconds = pace * steps_left
    unit = next((unit for unit in _UNITS if seconds >= 2 * _UNITS[unit]), "seconds")
    count = seconds / _UNITS.get(unit, 1)
    amount = f"{count:.1f}" if count < 10 else f"{count:,.0f}"
    return f"At {pace:.2f} s a step, the rest takes about {amount} {unit}, besides the evaluations"


def _status_text(runner: Any, in_progress: bool = False) -> str:
    if isinstance(runner.train_loop, IterBasedTrainLoop):
        place = f"step {runner.iter + in_progress:,}/{runner.max_iters:,}"
    else:
        place = f"epoch {runner.epoch + in_progress}/{runner.max_epochs}"
    if "train/loss" not in runner.message_hub.log_scalars:
        return place
    return f"{place}, loss {runner.message_hub.get_scalar('train/loss').mean(_LOSS_WINDOW):.3f}"
