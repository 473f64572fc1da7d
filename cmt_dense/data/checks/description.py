"""What `check` shows of any kind of labels: tables, problems, and a sheet of samples."""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from cmt_dense.data.formats.base import Item
from cmt_dense.data.problems import Problem
from cmt_dense.media.header import Size
from cmt_dense.media.images import read_image
from cmt_dense.media.pixels import PixelRule
from cmt_dense.structures import backdrop
from cmt_dense.viz.drawing import contact_sheet, titled

Samples = Iterator[tuple[Image.Image, str]]  # images with their labels drawn, each with a title

TILE = 400
_COLUMNS = 4
_PER_SPLIT = {"train": 8, "all": 12}
_TRIES = 50


class Description(NamedTuple):
    task: str  # the task that such labels train
    classes: list[str]
    counts: dict[str, dict[str, int]]  # by split
    tables: list[str]
    problems: list[Problem]
    sheet: Image.Image | None  # None if no image could be drawn
    contents: str = ""  # follows the format's name in the heading, such as ", with boxes"


def sheet_of(splits: Mapping[str, Samples], shrunk: int = 1) -> Image.Image | None:
    """Returns a contact sheet of each split's samples, whose side is `TILE / shrunk`."""
    tiles = [
        titled(picture, f"{name}: {title}")
        for name, samples in splits.items()
        for picture, title in islice(samples, shrunk**2 * _PER_SPLIT.get(name, _COLUMNS))
    ]
    return contact_sheet(tiles, min(shrunk * _COLUMNS, len(tiles))) if tiles else None


def photo(path: Path, labelled: Size | None, rule: PixelRule) -> Image.Image:
    """Reads an image at the size of a tile, so that Pillow need not copy a huge one whole."""
    return backdrop(read_image(path, labelled, rule), TILE)


def shuffled(items: Sequence[Item]) -> list[Item]:
    return random.Random(0).sample(items, min(_TRIES, len(items)))
