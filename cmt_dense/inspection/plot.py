"""Plots a comparison: each run's score against its latency, and by class."""

import warnings
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from cmt_dense.data.problems import printable
from cmt_dense.inspection.comparison import Comparison, Score
from cmt_dense.viz.curves import line_colour

_MOST_CLASSES, _LONGEST_NAME = 25, 32


@rc_context({"text.parse_math": False})  # a $ in a name is a $
def plot_comparison(found: Comparison) -> bytes:
    """A PNG. Of many classes, it shows those on which the runs differ most."""

    def spread(name: str) -> float:
        return float(
            np.ptp([run.by_class[name].value for run in found.runs if name in run.by_class])
        )

    kept = sorted(found.classes, key=spread, reverse=True)[:_MOST_CLASSES]
    classes, count = [name for name in found.classes if name in kept], len(found.runs)
    figure = Figure(
        figsize=(12, max(4.5, 1.5 + len(classes) * (0.15 + 0.08 * count))), layout="constrained"
    )
    overall, by_class = figure.subplots(1, 2)
    marks = []
    for number, run in enumerate(found.runs):
        style: dict[str, Any] = {"color": line_colour(number), "fmt": "o", "capsize": 3}
        marks.append(
            overall.errorbar(1000 * run.latency, run.score.value, _reach(run.score), **style)
        )
        for place, name in enumerate(classes):
            if score := run.by_class.get(name):
                offset = 0.7 * ((number + 0.5) / count - 0.5)
                by_class.errorbar(score.value, place + offset, xerr=_reach(score), **style)
    overall.set(title="The score, with its 95% interval", xlabel="latency, ms")
    overall.set_xlim(0, 1200 * max(run.latency for run in found.runs))
    overall.set_ylabel(found.figure)
    overall.legend(marks, [_short(run.name) for run in found.runs])
    by_class.set_yticks(range(len(classes)), list(map(_short, classes)))
    cut = f": the {len(classes)} that differ most" * (len(classes) < len(found.classes))
    by_class.set(title=f"By class{cut}", ylim=(len(classes) - 0.5, -0.5))
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    with warnings.catch_warnings(action="ignore"):  # of glyphs that the font lacks
        figure.savefig(png := BytesIO(), format="png", dpi=100)
    return png.getvalue()


def _reach(score: Score) -> list[list[float]]:
    return [[max(0, score.value - score.interval[0])], [max(0, score.interval[1] - score.value)]]


def _short(name: str) -> str:
    return printable(name)[-_LONGEST_NAME:]
