"""A place in a run's schedule, to go back to. mmengine's schedulers can only move forwards."""

from copy import deepcopy
from typing import Any


class Bookmark:
    def __init__(self, loop: Any) -> None:
        self._loop, self.step = loop, loop.iter
        self._counters = {name: getattr(loop, name) for name in ("_iter", "_epoch", "position")}
        self._schedulers = list(loop.runner.param_schedulers or ())
        self._states = deepcopy([scheduler.state_dict() for scheduler in self._schedulers])
        groups = (group.items() for group in loop.runner.optim_wrapper.param_groups)
        self._rates = deepcopy([{k: v for k, v in group if k != "params"} for group in groups])

    def go_back(self) -> None:
        """The weights and the optimizer's moments stay as they are."""
        vars(self._loop).update(self._counters)
        for scheduler, state in zip(self._schedulers, deepcopy(self._states), strict=True):
            scheduler.load_state_dict(state)
        groups = self._loop.runner.optim_wrapper.param_groups
        for group, rates in zip(groups, deepcopy(self._rates), strict=True):
            group.update(rates)
