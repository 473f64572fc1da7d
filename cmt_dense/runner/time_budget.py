"""Paces a schedule by the clock, so that its decay and last evaluation fit in --max-time."""

import math
import statistics
import time
from collections.abc import Callable
from itertools import islice, pairwise
from typing import Any

import torch

_FEW_STEPS = 300
_EVALUATION_SHARE = 0.1  # the largest share of the time for evaluations before the last
_SMALL_SHARE = 0.03  # an evaluation under this share of the budget is not timed again
_TIMED_BATCHES = 6
_SCORING = 1.15  # allows for the metric's own time, until an evaluation has measured it
_MARGIN = 1.2
_CLOSING_SECONDS = 3  # the last checkpoints and the plot


class TimeBudget:
    """Decides how far each step moves the schedule, and whether there is time to evaluate.

    A run's progress is the larger of its share of the steps and its share of the time. The schedule
    follows that progress, so it skips steps when the clock is ahead. If the machine then speeds up,
    the schedule waits while those steps are made up.
    """

    def __init__(
        self, seconds: float, started: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.seconds = seconds
        self._started = started
        self._clock = clock
        self._passes = 0.0  # the model's seconds in one evaluation
        self._scoring: float | None = None  # the metric's seconds in one evaluation
        self._left_when_timed = math.inf
        self._evaluating = 0.0
        self._origin = (0.0, 0)  # a time, and the schedule's step then
        self._steps = 0  # since this start of the run
        self._last_start = 0.0  # when the last step began, not counting evaluation time

    @property
    def spent(self) -> float:
        return self._clock() - self._started

    @property
    def evaluation_seconds(self) -> float:
        return self._passes * _SCORING if self._scoring is None else self._passes + self._scoring

    def stride(self, step: int, left_out: int, steps: int) -> int:
        """Returns how far the step that now begins moves the schedule.

        Args:
            step: Where the schedule stands.
            left_out: How many steps it has skipped so far.
            steps: Where it ends.
        """
        now = self.spent
        left = self._training_left()
        step_seconds = now - self._evaluating - self._last_start
        self._last_start = now - self._evaluating
        self._steps += 1
        if left <= 0:
            return steps - step
        if self._steps <= 2:  # the first step is slow, and says little about the others
            self._origin = (now, step)
            return 1
        if left < 2 * step_seconds:  # there is no time for another after this one
            return steps - step
        started, first = self._origin
        share = (now + step_seconds - started) / (now + left - started)
        by_time = first + math.floor(share * (steps - first))
        by_steps = step - left_out + 1
        return max(0, max(by_time, by_steps) - step)

    def should_time_evaluation(self, left_out: int) -> bool:
        """Whether to estimate now how long an evaluation takes.

        It is estimated at the start. While steps are being skipped and the estimate is large enough
        to matter, it is repeated each time the remaining time has halved.
        """
        if self._left_when_timed == math.inf:
            return True
        small = _SMALL_SHARE * self.seconds
        matters = left_out > 0 and min(self.evaluation_seconds, self._left_when_timed / 2) > small
        return matters and self._training_left() < self._left_when_timed / 2

    def time_evaluation(self, estimate: Callable[[], float]) -> None:
        before = self.spent
        self._passes = estimate()
        self._evaluating += self.spent - before
        self._left_when_timed = self._training_left()

    def allows_evaluation(self) -> bool:
        return self._evaluating + self.evaluation_seconds <= _EVALUATION_SHARE * self.spent

    def add_evaluation(self, seconds: float) -> None:
        self._passes = min(self._passes, seconds)
        self._scoring = seconds - self._passes
        self._evaluating += seconds

    def _training_left(self) -> float:
        return self.seconds - self.spent - _MARGIN * self.evaluation_seconds - _CLOSING_SECONDS


def estimate_passes(model: Any, step: Callable[[Any], Any], loader: Any) -> float:
    """Estimates the seconds that `model` takes over all of `loader`, by timing a few batches.

    The first batch is slow, so it counts only once.
    """
    was_training = model.training
    times = [time.monotonic()]
    model.eval()
    with torch.no_grad():
        for batch in islice(loader, _TIMED_BATCHES):
            step(batch)
            times.append(time.monotonic())
    model.train(was_training)
    first, *others = [end - start for start, end in pairwise(times)]
    return first + (len(loader) - 1) * statistics.median(others or [first])


def describe_left_out(left_out: int, steps: int) -> str:
    return (
        f"To keep to --max-time, {left_out:,} of {steps:,} steps were left out, so the model has "
        f"had {1 - left_out / steps:.0%} of its training"
    )


def describe_if_short(steps: int, is_weak: bool) -> str | None:
    """Names the likeliest cause of a weak model that has had few steps."""
    if not (is_weak and 0 < steps < _FEW_STEPS):
        return None
    return (
        f"The run was too short: {steps} step(s), where a model needs several hundred. That, and "
        "not the labels, is the likely cause of its low scores. Raise --max-time or --epochs"
    )
