"""Draws masks, and the legend of their classes."""

from collections.abc import Iterable, Mapping

import numpy as np
from PIL import Image, ImageDraw

from cmt_dense.viz.colours import colour_of
from cmt_dense.viz.text import lettering

_LINE_HEIGHT = 28


def draw_masks(
    image: Image.Image, masks: Iterable[tuple[np.ndarray, int]], opacity: float = 0.6
) -> Image.Image:
    """A copy of `image`, with each (boolean mask, label) pair painted on."""
    picture = image.convert("RGB")
    for mask, label in masks:
        cover = Image.fromarray((mask * 255 * opacity).astype(np.uint8))
        picture.paste(colour_of(label), mask=cover.resize(picture.size, Image.Resampling.NEAREST))
    return picture


def draw_labels(
    image: Image.Image, labels: np.ndarray, opacity: float = 0.6, ignored: int = 255
) -> Image.Image:
    """A copy of `image` with a label for each pixel painted on. `labels` may be of any size."""
    resized = Image.fromarray(labels.astype(np.int32)).resize(image.size, Image.Resampling.NEAREST)
    labels = np.array(resized)
    present = (int(label) for label in np.unique(labels) if label != ignored)
    return draw_masks(image, ((labels == label, label) for label in present), opacity)


def with_legend(picture: Image.Image, names: Mapping[int, str]) -> Image.Image:
    """`picture` above as many lines as it takes to name the colour of each label."""
    entries: list[tuple] = []
    left, line = 8.0, 0
    for label, name in names.items():
        name, font = lettering(name, 15)
        length = font.getlength(name) + 22
        if entries and left + length > picture.width:
            left, line = 8.0, line + 1
        entries.append((left, picture.height + (line + 0.5) * _LINE_HEIGHT, label, name, font))
        left += length + 20
    sheet = Image.new("RGB", (picture.width, picture.height + (line + 1) * _LINE_HEIGHT), "white")
    sheet.paste(picture)
    canvas = ImageDraw.Draw(sheet)
    for left, middle, label, name, font in entries:
        canvas.rectangle((left, middle - 8, left + 16, middle + 8), fill=colour_of(label))
        canvas.text((left + 22, middle), name, fill="black", font=font, anchor="lm")
    return sheet
