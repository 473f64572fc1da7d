"""Plots effective receptive fields, a row for each model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from cmt_dense.viz.figures import as_image, panel_size

_FAINTEST = 1e-4  # of a field's peak
_OUTLINES = ("solid", "dashed")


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
