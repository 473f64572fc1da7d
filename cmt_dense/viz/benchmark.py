"""Plots a benchmark: for each case, the models' times with their ranges, and their memory."""

from collections.abc import Mapping, Sequence
from statistics import median

from matplotlib.figure import Figure
from PIL import Image

from cmt_dense.viz.figures import as_image

Row = tuple[str, Sequence[float], float | None]  # a model, its seconds and its extra megabytes

_OURS, _OTHERS = "#0072B2", "#A9B4C0"


def plot_benchmark(cases: Mapping[str, Sequence[Row]]) -> Image.Image:
    """The first model of each case is ours."""
    heights = [0.8 + 0.26 * len(rows) for rows in cases.values()]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    grid = figure.subplots(len(cases), 2, sharey="row", squeeze=False, height_ratios=heights)
    for (title, rows), (times, memory) in zip(cases.items(), grid, strict=True):
        names, seconds, megabytes = zip(*rows, strict=True)
        colours, middles = [_OURS, *[_OTHERS] * (len(rows) - 1)], list(map(median, seconds))
        spread = [[abs(end(each) - median(each)) for each in seconds] for end in (min, max)]
        bars = times.barh(names, middles, xerr=spread, color=colours)
        times.bar_label(bars, fmt="%.3g", padding=4)
        bars = memory.barh(names, [value or 0 for value in megabytes], color=colours)
        memory.bar_label(bars, [f"{value:,.0f}" if value else "" for value in megabytes], padding=4)
        times.set_title(f"{title}: seconds", loc="left", fontsize=11)
        memory.set_title("extra memory, MB", loc="left", fontsize=11)
        times.invert_yaxis()
        for axes in (times, memory):
            axes.margins(x=0.15)
            axes.spines[["top", "right"]].set_visible(False)
    return as_image(figure)
