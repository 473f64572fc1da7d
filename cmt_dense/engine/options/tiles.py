"""Applies `train --tile`, and says where it is needed."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cmt_dense.data.checks.scans import scan_images
from cmt_dense.errors import UserError
from cmt_dense.flags.commands import TrainOptions
from cmt_dense.runs.config_tree import datasets_in
from cmt_dense.runs.record import Note, Setup
from cmt_dense.tasks import task_of

_CACHE = ".windows"  # in the work directory
_LEAST_SIDE = 32
_WIDEST = 2  # beyond this ratio, an image size bounds only the short side, as in 2048×512
_MUCH_SHRUNK = 8


def set_tile(setup: Setup, options: TrainOptions) -> None:
    """Call it once --image-size has been applied."""
    cfg, record, task = setup.cfg, setup.record, task_of(setup.cfg)
    tile: Any = options.tile
    if not (tile or record.tile):
        return
    if not task.is_dense:
        raise UserError("--tile: a classifier gives one answer for a whole image")
    if task.split_of(cfg, "train") is None:
        raise UserError("--tile needs --data")
    if isinstance(tile, list):
        if len(tile) > 2 or min(tile) < _LEAST_SIDE:
            raise UserError(
                f"--tile takes a side, or a width and a height, of {_LEAST_SIDE} or more"
            )
        record.tile = (tile[0], tile[-1])
        if options.size is None:
            task.set_image_size(cfg, record.tile)
    elif tile and (options.size or not record.tile):
        if (size := task.image_size(cfg)) is None:
            raise UserError("--tile needs a test pipeline with Resize(scale=(width, height))")
        record.tile = (size[0], size[1]) if max(size) <= _WIDEST * min(size) else (min(size),) * 2
    for dataset in datasets_in(cfg.train_dataloader):
        dataset["windows"] = {"size": record.tile, "cache": str(_cache(setup))}


@contextmanager
def holding_windows(setup: Setup) -> Iterator[None]:
    """The decoded images last for one start of a run, since the files may change in between."""
    shutil.rmtree(_cache(setup), ignore_errors=True)
    try:
        yield
    finally:
        shutil.rmtree(_cache(setup), ignore_errors=True)


def shrinking_notes(setup: Setup) -> list[Note]:
    task = task_of(setup.cfg)
    split, size = task.split_of(setup.cfg, "train"), task.image_size(setup.cfg)
    if setup.record.tile or not (task.is_dense and split and size):
        return []
    sizes = {file: scan.header.displayed for file, scan in scan_images(split.files())[0].items()}
    factors = {file: max(max(s) / max(size), min(s) / min(size)) for file, s in sizes.items()}
    if not (shrunk := [file for file in factors if factors[file] >= _MUCH_SHRUNK]):
        return []
    worst = max(shrunk, key=factors.__getitem__)
    text = (
        f"{len(shrunk)} training image(s) are shrunk {_MUCH_SHRUNK} times or more. {worst} is "
        f"{sizes[worst][0]} by {sizes[worst][1]}, and is shrunk {factors[worst]:.0f} times. If "
        "small things in them matter, pass --tile to learn from windows at full resolution"
    )
    return [Note(text)]


def _cache(setup: Setup) -> Path:
    return Path(setup.cfg.work_dir).resolve() / _CACHE
