"""Plots one pixel's attention over its image: a row for each stage, and a panel for each head."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from cmt_dense.viz.boxes import fitted
from cmt_dense.viz.figures import as_image, panel_size

_LARGEST_SIDE = 800
_OPACITY = 0.62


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
    # The image itself goes into the corner that the early stages, with their few heads, leave.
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
