"""Draws labelled boxes, and lays pictures out on a sheet."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from cmt_dense.viz.colours import colour_of

_GAP = 4


class Box(NamedTuple):
    xywh: Sequence[float]
    label: int
    caption: str


def draw_boxes(image: Image.Image, boxes: Iterable[Box], zoom: int = 1) -> Image.Image:
    """A copy of `image`, enlarged by `zoom` before drawing so that small images stay legible."""
    picture = image.convert("RGB").resize((image.width * zoom, image.height * zoom))
    canvas = ImageDraw.Draw(picture)
    font = ImageFont.load_default(size=max(12, min(picture.size) // 26))
    captions = []
    for box in boxes:
        x, y, width, height = (zoom * value for value in box.xywh)
        colour = colour_of(box.label)
        canvas.rectangle((x, y, x + width, y + height), outline=colour, width=2)
        captions.append((x, y, colour, box.caption))
    # After all the outlines, so that none strikes through a caption.
    for x, y, colour, caption in captions:
        _, _, text_width, text_height = canvas.textbbox((2, 2), caption, font)
        left = max(0, min(x, picture.width - text_width - 2))
        top = max(0, y - text_height)
        canvas.rectangle((left, top, left + text_width + 2, top + text_height), fill=colour)
        canvas.text((left + 2, top), caption, fill="black", font=font)
    return picture


def contact_sheet(pictures: Sequence[Image.Image], columns: int) -> Image.Image:
    width = max(picture.width for picture in pictures) + _GAP
    height = max(picture.height for picture in pictures) + _GAP
    rows = -(-len(pictures) // columns)
    sheet = Image.new("RGB", (columns * width - _GAP, rows * height - _GAP), "white")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % columns * width, index // columns * height))
    return sheet
