"""What the plots that are grids of images share."""

from collections.abc import Sequence

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

_PANEL_INCHES = 1.9
_MOST_ELONGATED = 2


def panel_size(shape: Sequence[int]) -> tuple[float, float]:
    """(width, height) in inches, for an image of `shape`. It is always wide enough for a title."""
    aspect = min(max(shape[0] / shape[1], 1 / _MOST_ELONGATED), _MOST_ELONGATED)
    return _PANEL_INCHES, _PANEL_INCHES * aspect


def as_image(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
