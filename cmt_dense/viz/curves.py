"""Plots a run's losses, learning rate and scores."""

from collections.abc import Mapping, Sequence
from io import BytesIO

import numpy as np
from matplotlib.figure import Figure

from cmt_dense.viz.colours import colour_of

_POINTS = 200
_MOST_LINES = 8


def plot_training(
    losses: Mapping[str, np.ndarray],
    rates: np.ndarray,
    scores: Mapping[str, Sequence[tuple[int, float]]],
) -> bytes:
    """A PNG. `losses` and `rates` have a value for each step, and `scores` (step, value) pairs."""
    figure = Figure(figsize=(13, 4), layout="constrained")
    loss_axes, score_axes, rate_axes = figure.subplots(1, 3, sharex=True)
    for number, (name, values) in enumerate(list(losses.items())[:_MOST_LINES]):
        colour = "black" if name == "loss" else line_colour(number - 1)
        loss_axes.plot(
            *_averaged(values), color=colour, label=name, marker="." * (len(values) < 30)
        )
    for number, (name, points) in enumerate(scores.items()):
        score_axes.plot(*zip(*points, strict=True), "o-", color=line_colour(number), label=name)
    rate_axes.plot(*_averaged(rates), color="black")
    if not scores:
        score_axes.text(0.5, 0.5, "not evaluated yet", ha="center", transform=score_axes.transAxes)
    for axes, title in zip(figure.axes, ("Losses", "Validation", "Learning rate"), strict=True):
        axes.set(title=title, xlabel="step")
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            for text in axes.legend().get_texts():
                text.set_parse_math(False)
    figure.savefig(png := BytesIO(), format="png", dpi=100)
    return png.getvalue()


def line_colour(number: int) -> str:
    return colour_of(number + (number >= 2))  # the third is a yellow too pale for a line


def _averaged(values: np.ndarray) -> tuple[list[float], list[float]]:
    """Means over equal stretches, since one step's loss is mostly noise."""
    length = max(1, -(-len(values) // _POINTS))
    stretches = [np.arange(len(values))[at : at + length] for at in range(0, len(values), length)]
    return [s.mean() + 1 for s in stretches], [float(values[s].mean()) for s in stretches]
