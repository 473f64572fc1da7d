"""What `compare` found, with its table and its plot."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from cmt_dense.data.problems import printable
from cmt_dense.options.wording import worded
from cmt_dense.viz.plots import line_colour
from cmt_dense.viz.tables import table

PLOT = "compare.png"
TABLE = "compare.txt"
VALUES = "compare.json"
_WIDEST_CELL = 36
_FOOTNOTE = (
    "Brackets hold 95% intervals, from resampling the images. A * marks a difference from the\n"
    "first run whose interval leaves out 0. They do not show what another seed would change."
)

_MOST_CLASSES = 25
_LONGEST_NAME = 32


@dataclass(frozen=True)
class Score:
    value: float
    interval: tuple[float, float]
    difference: float | None = None  # from the first run's
    difference_interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Compared:
    name: str
    images: int  # how many it was scored on
    score: Score
    by_class: dict[str, Score]
    parameters: int
    macs: int | None
    latency: float  # the median seconds from a decoded image to its prediction
    device: str
    training_seconds: float | None


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. `settings` has a value for each run, where they differ."""

    folder: Path
    figure: str
    digits: int
    runs: list[Compared]
    settings: dict[str, list[Any]]
    warnings: list[str]

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.by_class))

    def __repr__(self) -> str:
        return f"{self.text()}The plot is {self.folder / PLOT}"

    def text(self) -> str:
        def row(title: str, cell: Callable[[Compared], str | None]) -> list[str]:
            return [title, *(cell(run) or "-" for run in self.runs)]

        def scaled(value: float | None, unit: float) -> str | None:
            return None if value is None else f"{value / unit:,.2f}"

        rows = [row("", lambda run: _cell(run.name))]
        rows.append(row(self.figure, lambda run: self._with_interval(run.score)))
        if len(self.runs) > 1:
            rows.append(row("  difference", lambda run: self._difference(run.score)))
        for name in self.classes:
            scores = (run.by_class.get(name) for run in self.runs)
            cells = (
                f"{x.value:.{self.digits}f} {self._difference(x)}".strip() if x else "-"
                for x in scores
            )
            rows.append([f"  {_cell(name)}", *cells])
        rows += [
            row("Images scored", lambda run: f"{run.images:,}"),
            row("Parameters, M", lambda run: scaled(run.parameters, 1e6)),
            row("GMAC", lambda run: scaled(run.macs, 1e9)),
            row("Latency, ms", lambda run: f"{1000 * run.latency:,.1f} on {run.device}"),
            row("Training, minutes", lambda run: scaled(run.training_seconds, 60)),
            *([_cell(key), *map(_cell, values)] for key, values in self.settings.items()),
        ]
        lines = [table(rows), _FOOTNOTE, *(f"Warning: {worded(each)}" for each in self.warnings)]
        return "\n".join(lines) + "\n"

    def _with_interval(self, score: Score) -> str:
        return "{:.{d}f} [{:.{d}f}, {:.{d}f}]".format(score.value, *score.interval, d=self.digits)

    def _difference(self, score: Score) -> str:
        if score.difference_interval is None:
            return ""
        low, high = score.difference_interval
        text = "{:+.{d}f} [{:+.{d}f}, {:+.{d}f}]".format(score.difference, low, high, d=self.digits)
        return f"{text}*" if low > 0 or high < 0 else text


def _cell(value: object) -> str:
    text = "-" if value is None else printable(str(value))
    return text if len(text) <= _WIDEST_CELL else "…" + text[1 - _WIDEST_CELL :]


@rc_context({"text.parse_math": False})  # a $ in a name is a $
def plot_comparison(found: Comparison) -> bytes:
    """Returns the plot as a PNG. Of many classes, it shows those on which the runs differ most."""

    def spread(name: str) -> float:
        return float(
            np.ptp([run.by_class[name].value for run in found.runs if name in run.by_class])
        )

    kept = sorted(found.classes, key=spread, reverse=True)[:_MOST_CLASSES]
    classes = [name for name in found.classes if name in kept]
    count = len(found.runs)
    figure = Figure(
        figsize=(12, max(4.5, 1.5 + len(classes) * (0.15 + 0.08 * count))), layout="constrained"
    )
    overall, by_class = figure.subplots(1, 2)
    marks = []
    for number, run in enumerate(found.runs):
        style: dict[str, Any] = {"color": line_colour(number), "fmt": "o", "capsize": 3}
        marks.append(
            overall.errorbar(1000 * run.latency, run.score.value, _error_bar(run.score), **style)
        )
        for place, name in enumerate(classes):
            if score := run.by_class.get(name):
                offset = 0.7 * ((number + 0.5) / count - 0.5)
                by_class.errorbar(score.value, place + offset, xerr=_error_bar(score), **style)
    overall.set(title="The score, with its 95% interval", xlabel="latency, ms")
    overall.set_xlim(0, 1200 * max(run.latency for run in found.runs))
    overall.set_ylabel(found.figure)
    overall.legend(marks, [_short(run.name) for run in found.runs])
    by_class.set_yticks(range(len(classes)), list(map(_short, classes)))
    cut = f": the {len(classes)} that differ most" if len(classes) < len(found.classes) else ""
    by_class.set(title=f"By class{cut}", ylim=(len(classes) - 0.5, -0.5))
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    with warnings.catch_warnings(action="ignore"):  # of glyphs that the font lacks
        figure.savefig(png := BytesIO(), format="png", dpi=100)
    return png.getvalue()


def _error_bar(score: Score) -> list[list[float]]:
    return [[max(0, score.value - score.interval[0])], [max(0, score.interval[1] - score.value)]]


def _short(name: str) -> str:
    return printable(name)[-_LONGEST_NAME:]
