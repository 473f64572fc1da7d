"""Finds a font for a caption, since class names come in every script."""

import re
from functools import cache

from matplotlib import font_manager
from PIL import ImageFont

_STYLED = re.compile("bold|black|italic|oblique|light|thin|emoji", re.IGNORECASE)


def lettering(text: str, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """The text to draw, and its font. Characters that no installed font has are spelled U+4E09."""
    needed = {*map(ord, text)}
    path = next((path for path in _font_files() if needed <= _characters(path)), None)
    if path is None or not text.isprintable():
        path = _font_files()[0]
        drawn = _characters(path)
        text = "".join(
            c if ord(c) in drawn and c.isprintable() else f"U+{ord(c):04X} " for c in text
        )
    return text.rstrip(), _font(path, size)


@cache
def _font_files() -> list[str]:
    """DejaVu Sans, which matplotlib ships, and then the system's fonts."""
    own = font_manager.findfont("DejaVu Sans")
    # Asked anew, since matplotlib's own list misses fonts installed after its first use.
    others = sorted(font_manager.findSystemFonts(), key=lambda f: (bool(_STYLED.search(f)), f))
    # Last Resort has every character, each as an empty box.
    return [str(own), *(file for file in others if "lastresort" not in file.lower())]


@cache
def _characters(path: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(path).get_charmap())
    except (OSError, RuntimeError):  # a kind that FreeType cannot load
        return frozenset()


@cache
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
