"""Draws labelled boxes, and lays pictures out on a sheet."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from PIL import Image, ImageDraw

from cmt_dense.viz.colours import colour_of
from cmt_dense.viz.text import lettering

_GAP = 4
_LARGEST_FONT = 36
_TITLE_HEIGHT = 18


class Box(NamedTuple):
    xywh: Sequence[float]
    label: int
    caption: str


def draw_boxes(image: Image.Image, boxes: Sequence[Box]) -> Image.Image:
    """On a copy of `image`."""
    picture = image.convert("RGB")
    canvas = ImageDraw.Draw(picture)
    # Captions must not bury small objects.
    usual_side = median([max(box.xywh[2:]) for box in boxes] or [0])
    font_size = int(min(max(11, min(min(picture.size) / 32, usual_side / 4)), _LARGEST_FONT))
    captions = []
    for box in boxes:
        x, y, width, height = box.xywh
        # Thick enough for a large picture, without filling a small box.
        line_width = round(max(2, min(font_size / 8, width / 30, height / 30)))
        colour = colour_of(box.label)
        canvas.rectangle((x, y, x + width, y + height), outline=colour, width=line_width)
        if box.caption:
            captions.append((x, y, y + height, colour, box.caption))
    # After all the outlines, so that none strikes through a caption. Later boxes choose first.
    taken: list[tuple[float, float, float, float]] = []
    for x, y, bottom, colour, caption in reversed(captions):
        caption, font = lettering(caption, font_size)
        _, _, text_width, text_height = canvas.textbbox((2, 2), caption, font)
        left = max(0, min(x, picture.width - text_width - 2))
        # Above the box, inside it or below it. In a crowd it is left out, and the colour tells.
        for top in (y - text_height, y, bottom):
            top = max(0, min(top, picture.height - text_height))
            place = (left, top, left + text_width + 2, top + text_height)
            if not any(_overlap(place, other) for other in taken):
                canvas.rectangle(place, fill=colour)
                canvas.text((left + 2, top), caption, fill="black", font=font)
                taken.append(place)
                break
    return picture


def fitted(image: Image.Image, side: int) -> Image.Image:
    """Scaled up or down, so that its longer side is `side`."""
    width, height = (max(1, round(length * side / max(image.size))) for length in image.size)
    return image.resize((width, height), reducing_gap=3)


def titled(picture: Image.Image, title: str) -> Image.Image:
    sheet = Image.new("RGB", (picture.width, picture.height + _TITLE_HEIGHT), "white")
    sheet.paste(picture, (0, _TITLE_HEIGHT))
    title, font = lettering(title, 12)
    ImageDraw.Draw(sheet).text((2, _TITLE_HEIGHT // 2), title, "black", font, anchor="lm")
    return sheet


def side_by_side(pictures: Mapping[str, Image.Image]) -> Image.Image:
    return contact_sheet([titled(pictures[title], title) for title in pictures], len(pictures))


def contact_sheet(pictures: Sequence[Image.Image], columns: int) -> Image.Image:
    rows = [pictures[start : start + columns] for start in range(0, len(pictures), columns)]
    width = max(picture.width for picture in pictures) + _GAP
    heights = [max(picture.height for picture in row) + _GAP for row in rows]
    sheet = Image.new("RGB", (columns * width - _GAP, sum(heights) - _GAP), "white")
    for number, row in enumerate(rows):
        for column, picture in enumerate(row):
            sheet.paste(picture, (column * width, sum(heights[:number])))
    return sheet


def _overlap(a: Sequence[float], b: Sequence[float]) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
