"""What `compare` found, and its table."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cmt_dense.data.problems import printable
from cmt_dense.flags.wording import worded
from cmt_dense.viz.tables import table

PLOT, TABLE, VALUES = "compare.png", "compare.txt", "compare.json"
_WIDEST_CELL = 36
_KEY = (
    "Brackets hold 95% intervals, from resampling the images. A * marks a difference from the\n"
    "first run whose interval leaves out 0. They do not show what another seed would change."
)


@dataclass(frozen=True)
class Score:
    value: float
    interval: tuple[float, float]
    difference: float | None = None  # from the first run's
    difference_interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Compared:
    name: str
    images: int  # that it was scored on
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
        rows.append(row(self.figure, lambda run: self._alone(run.score)))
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
        lines = [table(rows), _KEY, *(f"Warning: {worded(each)}" for each in self.warnings)]
        return "\n".join(lines) + "\n"

    def _alone(self, score: Score) -> str:
        return "{:.{d}f} [{:.{d}f}, {:.{d}f}]".format(score.value, *score.interval, d=self.digits)

    def _difference(self, score: Score) -> str:
        if score.difference_interval is None:
            return ""
        low, high = score.difference_interval
        text = "{:+.{d}f} [{:+.{d}f}, {:+.{d}f}]".format(score.difference, low, high, d=self.digits)
        return text + "*" * (low > 0 or high < 0)


def _cell(value: object) -> str:
    text = "-" if value is None else printable(str(value))
    return text if len(text) <= _WIDEST_CELL else "…" + text[1 - _WIDEST_CELL :]
