"""Paces a schedule by the clock, so that it ends, decayed and evaluated, within --max-time."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from itertools import islice, pairwise
from typing import Any

import torch

_WINDOW = 50  # steps
_WINDOW_SHARE = 0.05  # of the budget, where steps are slow
_EVALUATION_SHARE = 0.1  # the most of the time that evaluations before the last may take
_SMALL_SHARE = 0.03  # of the budget, which is not worth timing the evaluation again for
_SPARE_SHARE = 0.08  # of the budget, which is worth going back into the schedule for
_TIMED_BATCHES = 6
_SCORING = 1.15  # for the metric's own time, until an evaluation has shown it
_MARGIN = 1.2
_CLOSING_SECONDS = 3  # the last checkpoints and the plot


class TimeBudget:
    """When the steps left would not fit, some of the schedule's steps are passed over.

    The pace is set anew after every step, so it follows a machine whose speed changes. If time
    is then to spare, those steps are made up, with the schedule held where it is.
    """

    def __init__(
        self, seconds: float, started: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.seconds = seconds
        self._started, self._clock = started, clock
        self._passes = 0.0  # the model's share of one evaluation
        self._scoring: float | None = None  # and the metric's
        self._left_when_timed = math.inf
        self._evaluating = 0.0
        self._step_starts: deque[float] = deque(maxlen=_WINDOW)
        self._steps = 0
        self._owed = 0.0

    @property
    def spent(self) -> float:
        return self._clock() - self._started

    @property
    def evaluation_seconds(self) -> float:
        return self._passes * _SCORING if self._scoring is None else self._passes + self._scoring

    def stride(self, steps_left: int, left_out: int) -> int:
        """How far the step that now begins moves the schedule. `steps_left` includes it."""
        starts, self._steps = self._step_starts, self._steps + 1
        if self._steps > 1:  # the first step is slow, and says little
            starts.append(self.spent - self._evaluating)
        while len(starts) > 3 and starts[-1] - starts[1] > _WINDOW_SHARE * self.seconds:
            starts.popleft()
        if (left := self._training_left()) <= 0:
            return steps_left
        if len(starts) < 2:
            return 1
        step_seconds = (starts[-1] - starts[0]) / (len(starts) - 1)
        # Half a step is held back, so that the last one ends in time.
        pace = steps_left * step_seconds / max(left - step_seconds / 2, step_seconds / 2)
        least = 0 if left_out > 0 else 1
        self._owed += max(pace, least)
        stride = min(max(int(self._owed), least), steps_left)
        self._owed -= stride
        return stride

    def should_time_evaluation(self, left_out: int) -> bool:
        """First of all, and again each time the rest has halved, while the answer costs steps."""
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

    def spare_share(self, estimate: Callable[[], float]) -> float:
        """After the last evaluation: the share of the budget that could still go to training.

        That is most of the evaluation's reserve, if the machine was busy when it was timed.
        """
        least = _SPARE_SHARE * self.seconds
        if self.seconds - self.spent < least:
            return 0
        self.time_evaluation(estimate)
        self._step_starts.clear()
        self._steps = 0
        return left / self.seconds if (left := self._training_left()) >= least else 0

    def allows_evaluation(self) -> bool:
        return self._evaluating + self.evaluation_seconds <= _EVALUATION_SHARE * self.spent

    def add_evaluation(self, seconds: float) -> None:
        self._passes = min(self._passes, seconds)
        self._scoring = seconds - self._passes
        self._evaluating += seconds

    def _training_left(self) -> float:
        return self.seconds - self.spent - _MARGIN * self.evaluation_seconds - _CLOSING_SECONDS


def estimate_passes(model: Any, loader: Any) -> float:
    """The seconds that `model` takes over `loader`, from a few batches. The first is slow."""
    was_training, times = model.training, [time.monotonic()]
    model.eval()
    with torch.no_grad():
        for batch in islice(loader, _TIMED_BATCHES):
            model.val_step(batch)
            times.append(time.monotonic())
    model.train(was_training)
    first, *others = [end - start for start, end in pairwise(times)]
    return first + (len(loader) - 1) * statistics.median(others or [first])


def describe_left_out(left_out: int, steps: int) -> str:
    return (
        f"To keep to --max-time, {left_out:,} of {steps:,} steps were left out, so the model has "
        f"had {1 - left_out / steps:.0%} of its training"
    )
