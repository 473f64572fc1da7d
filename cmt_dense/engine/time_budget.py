"""Paces a schedule by the clock, so that it ends, decayed and evaluated, within --max-time."""

import time
from collections import deque
from collections.abc import Callable

_WINDOW = 50
_EVALUATION_SHARE = 0.1  # the most of the time that evaluations before the last may take
_MARGIN = 1.3
_CLOSING_SECONDS = 3  # the last checkpoints and the plot


class TimeBudget:
    """When the steps left would not fit, some of the schedule's steps are passed over.

    The pace is set anew after every step, so it follows a machine whose speed changes.
    """

    def __init__(
        self, seconds: float, started: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.seconds = seconds
        self.evaluation_seconds = 0.0  # of one
        self._started, self._clock = started, clock
        self._evaluating = 0.0
        self._step_starts: deque[float] = deque(maxlen=_WINDOW)
        self._owed = 0.0

    @property
    def spent(self) -> float:
        return self._clock() - self._started

    def steps_to_skip(self, steps_left: int) -> int:
        """Call it as each step begins. `steps_left` includes that one."""
        starts = self._step_starts
        starts.append(self.spent - self._evaluating)
        left = self.seconds - self.spent - _MARGIN * self.evaluation_seconds - _CLOSING_SECONDS
        if left <= 0:
            return steps_left - 1
        if len(starts) < 3:  # the first step is slow, and says little
            return 0
        step_seconds = (starts[-1] - starts[1]) / (len(starts) - 2)
        self._owed += max(0.0, steps_left * step_seconds / left - 1)
        skipped = min(int(self._owed), steps_left - 1)
        self._owed -= skipped
        return skipped

    def allows_evaluation(self) -> bool:
        return self._evaluating + self.evaluation_seconds <= _EVALUATION_SHARE * self.spent

    def add_evaluation(self, seconds: float) -> None:
        self.evaluation_seconds = seconds
        self._evaluating += seconds
