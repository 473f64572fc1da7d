"""Draws boxes, masks and captions, and lays pictures out on a sheet."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from colorsys import hsv_to_rgb
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# Okabe and Ito's colours, which stay distinct under colour blindness.
_COLOURS: tuple[str, ...] = ("#E69F00", "#56B4E9", "#F0E442", "#009E73", "#CC79A7", "#D55E00")
# Then a dozen more that differ from those, and from each other.
_COLOURS += ("#8A6BFF", "#7CFC5A", "#FF3355", "#22FFF0", "#FF4DFF", "#F5F5F5")
_COLOURS += ("#9C7A4A", "#FFC2B0", "#8A9A1E", "#3F7BFF", "#8C8C96", "#D5C2FF")

_STYLED = re.compile("bold|black|italic|oblique|light|thin|emoji", re.IGNORECASE)
_FONT_FOLDERS = (
    *("/usr/share/fonts", "/usr/local/share/fonts", "~/.fonts", "~/.local/share/fonts"),
    *("/System/Library/Fonts", "/Library/Fonts", "~/Library/Fonts", "$WINDIR/Fonts"),
)
_GAP = 4
_LARGEST_FONT = 36
_TITLE_HEIGHT = 18
_LINE_HEIGHT = 28


def colour_of(label: int) -> str:
    if label < len(_COLOURS):
        return _COLOURS[label]
    # Steps of the golden angle keep neighbours apart. All are light enough for black text.
    saturation, value = ((0.75, 1.0), (0.35, 0.95), (0.6, 0.75))[label % 3]
    levels = hsv_to_rgb(label * 0.618034 % 1, saturation, value)
    return "#" + bytes(round(255 * level) for level in levels).hex().upper()


def lettering(text: str, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """Returns the text to draw, and a font for it.

    If no installed font has every character, those that Pillow's own lacks are spelled as U+4E09.
    """
    if text.isprintable():
        for path in _font_files():
            if all(_has_glyph(path, character) for character in text):
                return text.rstrip(), _font(path, size)
    spelled = (c if c.isprintable() and _has_glyph(None, c) else f"U+{ord(c):04X} " for c in text)
    return "".join(spelled).rstrip(), _font(None, size)


def _font_files() -> Iterator[str | None]:
    """Yields None for Pillow's own font, which every install has, and then the paths of others."""
    yield None
    yield from _installed_fonts()


@cache
def _installed_fonts() -> list[str]:
    spec = find_spec("matplotlib")  # which ships DejaVu Sans
    own = Path(spec.origin).parent.rglob("DejaVuSans.ttf") if spec and spec.origin else ()
    folders = (Path(os.path.expandvars(folder)).expanduser() for folder in _FONT_FOLDERS)
    found = (str(file) for folder in folders for file in folder.rglob("*.[oOtT][tT][fFcC]"))
    others = sorted(found, key=lambda file: (bool(_STYLED.search(file)), file))
    # Last Resort has every character, each as an empty box.
    return [*map(str, own), *(file for file in others if "lastresort" not in file.lower())]


@cache
def _has_glyph(path: str | None, character: str) -> bool:
    """Whether the font draws the character otherwise than one that no font has."""
    try:
        ours, missing = (bytes(_font(path, 16).getmask(each)) for each in (character, "\U0010ffff"))
    except OSError:  # a kind that FreeType cannot load
        return False
    return ours != missing or character == " "


@lru_cache(maxsize=64)
def _font(path: str | None, size: int) -> Any:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


class Box(NamedTuple):
    xywh: Sequence[float]
    label: int
    caption: str


def draw_boxes(image: Image.Image, boxes: Sequence[Box]) -> Image.Image:
    """Returns a copy of `image` with the boxes and their captions drawn on it."""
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
    # Captions come after all the outlines, so that none is struck through. Later boxes go first.
    taken: list[tuple[float, float, float, float]] = []
    for x, y, bottom, colour, caption in reversed(captions):
        caption, font = lettering(caption, font_size)
        _, _, text_width, text_height = canvas.textbbox((2, 2), caption, font)
        left = max(0, min(x, picture.width - text_width - 2))
        # Try above the box, inside it and below it. With no room, only the colour shows the class.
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
    """Returns `image` scaled up or down, so that its longer side is `side`."""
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


def draw_masks(
    image: Image.Image, masks: Iterable[tuple[np.ndarray, int]], opacity: float = 0.6
) -> Image.Image:
    """Returns a copy of `image` with each (boolean mask, label) pair painted on."""
    picture = image.convert("RGB")
    for mask, label in masks:
        cover = Image.fromarray((mask * 255 * opacity).astype(np.uint8))
        picture.paste(colour_of(label), mask=cover.resize(picture.size, Image.Resampling.NEAREST))
    return picture


def draw_labels(
    image: Image.Image, labels: np.ndarray, opacity: float = 0.6, ignored: int = 255
) -> Image.Image:
    """Returns a copy of `image` with a label map painted on. `labels` is resized to fit."""
    resized = Image.fromarray(labels.astype(np.int32)).resize(image.size, Image.Resampling.NEAREST)
    labels = np.array(resized)
    present = (int(label) for label in np.unique(labels) if label != ignored)
    return draw_masks(image, ((labels == label, label) for label in present), opacity)


def with_legend(picture: Image.Image, names: Mapping[int, str]) -> Image.Image:
    """Returns `picture` with a legend below it that names the colour of each label."""
    entries: list[tuple] = []
    left = 8.0
    line = 0
    for label, name in names.items():
        name, font = lettering(name, 15)
        length = font.getlength(name) + 22
        if entries and left + length > picture.width:
            left = 8.0
            line = line + 1
        entries.append((left, picture.height + (line + 0.5) * _LINE_HEIGHT, label, name, font))
        left += length + 20
    sheet = Image.new("RGB", (picture.width, picture.height + (line + 1) * _LINE_HEIGHT), "white")
    sheet.paste(picture)
    canvas = ImageDraw.Draw(sheet)
    for left, middle, label, name, font in entries:
        canvas.rectangle((left, middle - 8, left + 16, middle + 8), fill=colour_of(label))
        canvas.text((left + 22, middle), name, fill="black", font=font, anchor="lm")
    return sheet
