"""Random views of unlabelled images and videos, read from the files as they are needed."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.logging import print_log
from torch.utils.data import Dataset

from cmt_dense.console import progress, warn
from cmt_dense.data.checks.scans import measure_pixels
from cmt_dense.data.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, files_under, is_image
from cmt_dense.data.mm.jitter import recoloured
from cmt_dense.data.problems import Problem, summarise
from cmt_dense.errors import UserError
from cmt_dense.media.images import read_header, read_pages
from cmt_dense.media.pixels import PixelRule, as_picture
from cmt_dense.media.video import count_seconds, read_frame

_SIDES = (0.35, 1.0)  # the range of a view's side, as shares of its image's shorter side
_MOST_ENLARGEMENT = 1.5  # a crop is enlarged by at most this, unless the image is too small
_STRETCH = 1.25
_MOST_UNREADABLE = 100  # in a row


def index_media(paths: Sequence[Path]) -> dict[str, Any]:
    """Lists the files under `paths`, each with its number of pages or of seconds."""
    files: set[Path] = set()
    for path in paths:
        if not path.exists():
            raise UserError(f"{path}: no such file or folder")
        path = path.resolve()
        found = files_under(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES) if path.is_dir() else [path]
        if not found:
            raise UserError(f"{path}: holds no images or videos")
        files.update(found)
    counts = {}
    problems = []
    with progress("Listing", len(files), "file") as bar:
        for file in sorted(files):
            try:
                counts[file] = read_header(file).pages if is_image(file) else count_seconds(file)
            except UserError as error:
                problems.append(Problem("Files that cannot be read, left out", str(error)))
            bar.update()
    if not counts:
        raise UserError(problems[0].message)
    if problems:
        warn(summarise(problems))
    rule = measure_pixels(list(filter(is_image, counts)), thoroughly=False)
    return {"files": {str(file): n for file, n in counts.items()}, "pixels": rule.to_config()}


class RandomViews(Dataset):
    """Each sample is a square crop of an image, of a page, or of one second's frame of a video.

    Args:
        index: A JSON file that holds the result of `index_media`.
        side: The side of a view, in pixels.
        colour: As in `Jitter`.
    """

    def __init__(self, index: str, side: int = 128, colour: float = 0.2) -> None:
        if not Path(index).is_file():
            raise UserError(f"{index}: is missing. Repeat the `pretrain` command, with --resume")
        listed: Mapping[str, Any] = json.loads(Path(index).read_bytes())
        self.side = side
        self.colour = colour
        self.metainfo = dict[str, Any]()
        self.files = list(listed["files"])
        self.rule = PixelRule.from_config(listed["pixels"])
        self._starts = np.cumsum([0, *listed["files"].values()])
        self._reported: set[str] = set()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        image = self._readable(index)
        whole = np.array(image.shape[1::-1])
        largest = _SIDES[1] * whole.min()
        least = min(max(_SIDES[0] * whole.min(), self.side / _MOST_ENLARGEMENT), largest)
        side = math.exp(np.random.uniform(math.log(least), math.log(largest)))
        stretch = _STRETCH ** np.random.uniform(-0.5, 0.5)
        size = np.clip(side * np.array([stretch, 1 / stretch]), 1, whole).astype(int)
        x, y = np.random.randint(whole - size + 1)
        method = cv2.INTER_AREA if side > 2 * self.side else cv2.INTER_LINEAR
        crop = image[y : y + size[1], x : x + size[0]]
        view = cv2.resize(crop, (self.side, self.side), interpolation=method)
        inputs = torch.from_numpy(recoloured(view, self.colour)).permute(2, 0, 1)
        return {"inputs": inputs.flip(2) if np.random.random() < 0.5 else inputs}

    def _readable(self, index: int) -> np.ndarray:
        """Reads a sample, or a random other if its file is damaged, so that a long run goes on."""
        for _ in range(_MOST_UNREADABLE):
            try:
                return self._read(index)
            except UserError as error:
                fault = str(error)
                index = np.random.randint(len(self))
            if fault not in self._reported:
                self._reported.add(fault)
                print_log(f"{fault}. It is left out", "current", level=logging.WARNING)
        raise UserError(f"{fault}, like the {_MOST_UNREADABLE - 1} images before it")

    def _read(self, index: int) -> np.ndarray:
        row = int(self._starts.searchsorted(index, side="right")) - 1
        file = Path(self.files[row])
        number = int(index - self._starts[row])
        if not is_image(file):
            return read_frame(file, number)
        *_, page = islice(read_pages(file, None, self.rule.count), number + 1)
        return as_picture(self.rule.apply(page, file))
