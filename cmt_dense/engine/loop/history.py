"""A run's losses and scores so far. They lie in the message hub, so checkpoints carry them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cmt_dense.tasks import task_of

_EVALUATIONS = "evaluations"


def evaluations(runner: Any) -> dict[int, tuple[int, dict[str, float]]]:
    """By the schedule's step: the steps really taken, and the scores."""
    return runner.message_hub.get_info(_EVALUATIONS, {})


def add_evaluation(runner: Any, metrics: Mapping[str, Any]) -> None:
    figures = task_of(runner.cfg).figures_in(metrics)
    names = [each.key for each in figures if each.said] or list(metrics)[:4]
    scores = {name: float(metrics[name]) for name in names if np.isscalar(metrics[name])}
    taken = len(step_history(runner).get("loss", ()))
    runner.message_hub.update_info(
        _EVALUATIONS, {**evaluations(runner), runner.iter: (taken, scores)}
    )


def headline_scores(runner: Any) -> list[float]:
    """The figure that picks the best checkpoint, in order. Empty if the metrics lack it."""
    rows = [scores for _, scores in sorted(evaluations(runner).values(), key=lambda row: row[0])]
    figures = task_of(runner.cfg).figures_in(rows[-1]) if rows else []
    return [scores.get(figures[0].key, -math.inf) for scores in rows] if figures else []


def evaluations_since_best(runner: Any) -> int | None:
    scores = headline_scores(runner)
    return len(scores) - 1 - scores.index(max(scores)) if scores else None


def step_history(runner: Any) -> dict[str, np.ndarray]:
    scalars = runner.message_hub.log_scalars.items()
    return {k.removeprefix("train/"): v.data[0] for k, v in scalars if k.startswith("train/")}
