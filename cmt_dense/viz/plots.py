"""Plots training curves, benchmark results, attention maps and receptive fields."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from cmt_dense.viz.drawing import colour_of, fitted

_PANEL_INCHES = 1.9
_MOST_ELONGATED = 2

_POINTS = 200
_MOST_LINES = 8

Row = tuple[str, Sequence[float], float | None]  # a model, its seconds and its extra megabytes

_OURS = "#0072B2"
_OTHERS = "#A9B4C0"

_LARGEST_SIDE = 800
_OPACITY = 0.62

_FAINTEST = 1e-4  # the bottom of the colour scale, as a fraction of a receptive field's peak
_OUTLINES = ("solid", "dashed")


def panel_size(shape: Sequence[int]) -> tuple[float, float]:
    """Returns a panel's (width, height) in inches for an image's `shape`, with room for a title."""
    aspect = min(max(shape[0] / shape[1], 1 / _MOST_ELONGATED), _MOST_ELONGATED)
    return _PANEL_INCHES, _PANEL_INCHES * aspect


def as_image(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def plot_training(
    losses: Mapping[str, np.ndarray],
    rates: np.ndarray,
    scores: Mapping[str, Sequence[tuple[int, float]]],
) -> bytes:
    """Returns a PNG of the losses, the validation scores and the learning rate.

    `losses` and `rates` have a value for each step, and `scores` has (step, value) pairs.
    """
    figure = Figure(figsize=(13, 4), layout="constrained")
    loss_axes, score_axes, rate_axes = figure.subplots(1, 3, sharex=True)
    for number, (name, values) in enumerate(list(losses.items())[:_MOST_LINES]):
        colour = "black" if name == "loss" else line_colour(number - 1)
        marker = "." if len(values) < 30 else ""
        loss_axes.plot(*_averaged(values), color=colour, label=name, marker=marker)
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
    return colour_of(number + (number >= 2))  # skips the third, a yellow too pale for a line


def _averaged(values: np.ndarray) -> tuple[list[float], list[float]]:
    """Returns steps and means over equal stretches, since one step's loss is mostly noise."""
    length = max(1, -(-len(values) // _POINTS))
    stretches = [np.arange(len(values))[at : at + length] for at in range(0, len(values), length)]
    return [s.mean() + 1 for s in stretches], [float(values[s].mean()) for s in stretches]


def plot_benchmark(cases: Mapping[str, Sequence[Row]]) -> Image.Image:
    """Plots each case's times and memory as bars. The first model, ours, is highlighted."""
    heights = [0.8 + 0.26 * len(rows) for rows in cases.values()]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    grid = figure.subplots(len(cases), 2, sharey="row", squeeze=False, height_ratios=heights)
    for (title, rows), (times, memory) in zip(cases.items(), grid, strict=True):
        names, seconds, megabytes = zip(*rows, strict=True)
        colours = [_OURS, *[_OTHERS] * (len(rows) - 1)]
        middles = list(map(median, seconds))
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


class AttentionRow(NamedTuple):
    label: str
    weights: np.ndarray  # [heads, key rows, key columns]
    x_edges: np.ndarray  # of the keys, in the image's pixels
    y_edges: np.ndarray


def plot_attention(
    image: Image.Image, pixel: Sequence[int], rows: Sequence[AttentionRow], title: str
) -> Image.Image:
    width, height = panel_size(image.size[::-1])
    heads = [len(row.weights) for row in rows]
    # The early stages have few heads, which leaves the top right corner free for the image.
    beside = max(heads[:-1], default=heads[0])
    columns = max(*heads, beside + 2)
    size = (max(8, columns * width + 1.4), len(rows) * (height + 0.3) + 0.5)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.add_gridspec(len(rows), columns)
    reduced = fitted(image, min(_LARGEST_SIDE, max(image.size)))
    grey = reduced.convert("L").convert("RGB")
    for number, row in enumerate(rows):
        for head, weights in enumerate(row.weights):
            axes = figure.add_subplot(grid[number, head])
            shown = axes.pcolorfast(
                row.x_edges, row.y_edges, weights / weights.max(), cmap="inferno", vmin=0, vmax=1
            )
            shown.set(alpha=_OPACITY, zorder=1)
            _draw_image(axes, grey, image.size, pixel, marker_size=8)
            axes.set_title(f"head {head + 1}: peak {weights.max():.1%}", fontsize=11, pad=4)
            if head == 0:
                axes.set_ylabel(row.label, fontsize=12, fontweight="bold")
    corner = figure.add_subplot(grid[: max(1, len(rows) - 1), beside:])
    _draw_image(corner, reduced, image.size, pixel, marker_size=16)
    bar = figure.colorbar(shown, ax=figure.axes, shrink=0.6, pad=0.01, aspect=30)
    bar.set_label("weight, as a share of the head's peak")
    figure.suptitle(title, fontsize=14)
    return as_image(figure)


def _draw_image(
    axes: Any, image: Image.Image, size: Sequence[int], pixel: Sequence[int], marker_size: int
) -> None:
    width, height = size
    axes.imshow(image, extent=(0, width, height, 0), zorder=0)
    mark = {"color": "#22FFF0", "markeredgecolor": "black", "markersize": marker_size}
    axes.plot(pixel[0] + 0.5, pixel[1] + 0.5, "P", clip_on=False, **mark)
    axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[], frame_on=False)


class FieldPanel(NamedTuple):
    title: str
    field: np.ndarray
    squares: Mapping[str, tuple[int, int, int]]  # left, top and side, by the share that it holds
    is_random: bool


def plot_fields(rows: Sequence[tuple[str, Sequence[FieldPanel | None]]], title: str) -> Image.Image:
    first = next(panel for _, panels in rows for panel in panels if panel)
    width, height = panel_size(first.field.shape)
    columns = max(len(panels) for _, panels in rows)
    size = (max(8, columns * width + 1.2), len(rows) * (height + 0.5) + 0.7)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(rows), columns, squeeze=False)
    for (name, panels), line in zip(rows, grid, strict=True):
        for axes, panel in zip(line, [*panels, *[None] * columns], strict=False):
            axes.set(xticks=[], yticks=[], frame_on=False)
            if panel is not None:
                shown = _draw(axes, panel)
        line[0].set_ylabel(name, fontsize=12, fontweight="bold")
    bar = figure.colorbar(shown, ax=grid, shrink=min(0.8, 3 / size[1]), pad=0.015)
    bar.set_label("gradient, as a share of its peak")
    figure.suptitle(title, fontsize=12)
    keys = (f"{style}: {share}" for style, share in zip(_OUTLINES, first.squares, strict=True))
    figure.supxlabel(
        f"The smallest squares that hold a share of the gradient ({', '.join(keys)}), "
        "and their sides in pixels",
        fontsize=10,
    )
    return as_image(figure)


def _draw(axes: Any, panel: FieldPanel) -> Any:
    height, width = panel.field.shape
    relative = (panel.field / panel.field.max()).clip(min=_FAINTEST)
    scale = LogNorm(_FAINTEST, 1)
    shown = axes.imshow(relative, "inferno", scale, extent=(0, width, height, 0))
    for style, (left, top, side) in zip(_OUTLINES, panel.squares.values(), strict=True):
        axes.add_patch(Rectangle((left, top), side, side, fill=False, ec="white", lw=0.9, ls=style))
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.set_title(panel.title, fontsize=11, pad=4)
    sides = (f"{share}: {side}" for share, (_, _, side) in panel.squares.items())
    axes.set_xlabel("    ".join(sides), fontsize=10, labelpad=2)
    if panel.is_random:
        tag = {"facecolor": "black", "alpha": 0.6, "linewidth": 0, "pad": 2}
        place = {"transform": axes.transAxes, "va": "top"}
        axes.text(0.03, 0.96, "random weights", color="white", fontsize=9, bbox=tag, **place)
    return shown
