"""Turns the results of accuracy_benchmark.py into a table and a plot.

By itself, it joins several runs: python tools/accuracy_report.py */results.json --plot all.png
"""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import cycle, product
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import FillStyleType

OURS = "ours"
_COLUMNS = 3
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#56B4E9")
_FILLS: tuple[FillStyleType, ...] = ("full", "none", "left", "bottom")  # one for each hardware


@dataclass(frozen=True)
class Row:
    """One contender on one data set, in one time and at one image size, with a trial per seed."""

    hardware: str
    data: str
    seconds: float
    contender: str
    size: int | None
    trials: Sequence[Mapping[str, Any]]

    @property
    def metric(self) -> str:
        return next(iter(self.trials[0]["scores"]["val"]))

    def scores(self, split: str, name: str | None = None) -> list[float]:
        return [trial["scores"][split][name or self.metric] for trial in self.trials]

    def mean_of(self, name: str) -> float:
        return mean(trial[name] for trial in self.trials)


def best_rows(trials: Iterable[Mapping[str, Any]]) -> list[Row]:
    """Groups the seeds, and keeps each contender's image size with the best validation score."""
    by_size: dict[Any, dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        key = trial["hardware"], trial["data"], trial["seconds"], trial["contender"]
        by_size[key][trial["size"]].append(trial)
    return [
        max(
            (Row(hardware, data, seconds, contender, size, seeds) for size, seeds in sizes.items()),
            key=lambda row: mean(row.scores("val")),
        )
        for (hardware, data, seconds, contender), sizes in by_size.items()
    ]


def tables(rows: Sequence[Row], split: str) -> str:
    """Returns Markdown with a table for each kind of hardware, since their minutes differ."""
    return "\n".join(
        f"On {hardware}:\n\n{_table([row for row in rows if row.hardware == hardware], split)}"
        for hardware in dict.fromkeys(row.hardware for row in rows)
    )


def _table(rows: Sequence[Row], split: str) -> str:
    """Returns a table, and after it our score's ratio to each other contender's."""
    titles = ["Data", "Contender", "Minutes", "AP or mIoU", "AP50", "Seeds' range"]
    titles += ["Milliseconds", "At 640×640"]
    lines = [titles, ["---"] * len(titles)]
    for row in rows:
        scores = row.scores(split)
        lines.append(
            [
                row.data.replace("|", r"\|"),
                row.contender + (f" at {row.size}" if row.size else ""),
                f"{row.mean_of('minutes'):.1f}",
                f"{mean(scores):.3f}",
                f"{mean(row.scores(split, 'AP50')):.3f}" if row.metric == "AP" else "",
                f"{max(scores) - min(scores):.3f}" if len(scores) > 1 else "One seed",
                f"{row.mean_of('latency'):.0f}",
                f"{row.mean_of('latency_at_640'):.0f}",
            ]
        )
    text = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    return text + "".join(f"\n{line}\n" for line in _ratios(rows, split))


def _ratios(rows: Sequence[Row], split: str) -> list[str]:
    ours = {(r.data, r.seconds): mean(r.scores(split)) for r in rows if r.contender == OURS}
    ratios: dict[tuple[float, str, str], dict[str, float]] = defaultdict(dict)
    for row in rows:
        own, other = ours.get((row.data, row.seconds)), mean(row.scores(split))
        if row.contender != OURS and own is not None and other > 0:
            ratios[row.seconds, row.contender, row.metric][row.data] = own / other
    return [
        f"At {seconds / 60:.3g} minutes, our {metric} over that of {contender} is "
        f"{geometric_mean(found.values()) if all(found.values()) else 0:.2f}, as a geometric mean "
        f"of {', '.join(f'{ratio:.2f} on {data}' for data, ratio in found.items())}."
        for (seconds, contender, metric), found in ratios.items()
    ]


def plot(rows: Sequence[Row], split: str) -> bytes:
    """Returns a PNG of the score against minutes, with a panel for each data set."""
    names = list(dict.fromkeys(row.data for row in rows))
    contenders = dict.fromkeys(row.contender for row in rows)
    looks: dict[str, dict[str, Any]] = {
        contender: {"color": colour, "marker": marker}
        for contender, colour, marker in zip(contenders, _COLOURS, "osD^v", strict=False)
    }
    fills = dict(zip(dict.fromkeys(row.hardware for row in rows), cycle(_FILLS)))
    columns = min(_COLUMNS, len(names))
    lines = math.ceil(len(names) / columns)
    figure = Figure(figsize=(max(5, 3.2 * columns), 0.9 + 2.6 * lines), layout="constrained")
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(lines, columns, number)
        for (contender, look), (hardware, fill) in product(looks.items(), fills.items()):
            key = name, contender, hardware
            own = [row for row in rows if (row.data, row.contender, row.hardware) == key]
            own.sort(key=lambda row: row.seconds)
            minutes = [row.mean_of("minutes") for row in own]
            scores = [row.scores(split) for row in own]
            axes.plot(minutes, list(map(mean, scores)), fillstyle=fill, **look)
            lowest, highest = list(map(min, scores)), list(map(max, scores))
            axes.vlines(minutes, lowest, highest, color=look["color"])
        axes.set_title(name, parse_math=False)
        metric = next(row.metric for row in rows if row.data == name)
        axes.set(xlabel="minutes", ylabel=f"{split} {metric}")
        axes.update_datalim([(0, 0)])
        axes.margins(0.1)
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    handles = [Line2D([], [], **look) for look in looks.values()]
    figure.legend(handles, looks, loc="outside upper center", ncols=_COLUMNS)
    handles = [Line2D([], [], c="grey", ls="", marker="o", fillstyle=x) for x in fills.values()]
    figure.legend(handles, fills, loc="outside lower center", ncols=min(2, columns))
    figure.savefig(png := BytesIO(), format="png", dpi=100)
    return png.getvalue()


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="+", type=Path, help="files named results.json")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="a new file")
    parser.add_argument("--split", choices=["val", "test"], default="val", help="by default, val")
    options = parser.parse_args(words)
    if options.plot and options.plot.exists():
        parser.error(f"--plot {options.plot}: exists. Name a new file")
    trials = []
    for file in options.results:
        try:
            found = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            parser.error(f"{file}: {error}")
        if not all(options.split in trial["scores"] for trial in found):
            parser.error(f"{file}: has no scores on the {options.split} split")
        trials += found
    print(tables(rows := best_rows(trials), options.split))
    if options.plot:
        options.plot.write_bytes(plot(rows, options.split))


if __name__ == "__main__":
    main()
