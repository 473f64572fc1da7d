"""Draws masks, and the legend of their classes."""

from collections.abc import Iterable, Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cmt_dense.viz.colours import colour_of

_LEGEND_HEIGHT = 32


def draw_masks(
    image: Image.Image, masks: Iterable[tuple[np.ndarray, int]], opacity: float = 0.6, zoom: int = 1
) -> Image.Image:
    """A copy of `image`, enlarged by `zoom`, with each (boolean mask, label) pair painted on."""
    picture = image.convert("RGB").resize((image.width * zoom, image.height * zoom))
    for mask, label in masks:
        cover = Image.fromarray((mask * 255 * opacity).astype(np.uint8))
        picture.paste(colour_of(label), mask=cover.resize(picture.size, Image.Resampling.NEAREST))
    return picture


def with_legend(picture: Image.Image, names: Mapping[int, str]) -> Image.Image:
    """`picture` above one line that names the colour of each label."""
    sheet = Image.new("RGB", (picture.width, picture.height + _LEGEND_HEIGHT), "white")
    sheet.paste(picture)
    canvas, font = ImageDraw.Draw(sheet), ImageFont.load_default(size=16)
    left, middle = 8.0, picture.height + _LEGEND_HEIGHT // 2
    for label, name in names.items():
        canvas.rectangle((left, middle - 8, left + 16, middle + 8), fill=colour_of(label))
        canvas.text((left + 22, middle), name, fill="black", font=font, anchor="lm")
        left += canvas.textlength(name, font) + 44
    return sheet
