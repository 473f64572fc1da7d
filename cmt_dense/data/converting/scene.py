"""One image with its labels, on its way from any format to another."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cmt_dense.data.labels.annotations import Record
from cmt_dense.data.media.header import Size
from cmt_dense.data.problems import Problem

Lost = Counter[str]


@dataclass(frozen=True)
class Scene:
    image: Path
    size: Size  # that it was labelled at
    # As COCO has them, but with `category_id` as an index into the classes.
    objects: Callable[[], list[Record]]
    mask: Callable[[], tuple[Sequence[str], np.ndarray]]  # its classes, and each pixel's
    stem: str | None = None  # of its copy, if not the image's own


Scenes = dict[str, list[Scene]]  # by split


class Source(NamedTuple):
    classes: list[str]
    scenes: Scenes
    problems: list[Problem]
