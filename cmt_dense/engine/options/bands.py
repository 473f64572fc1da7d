"""Applies --bands, and measures the intensity range of the training images."""

import logging
from dataclasses import replace

from cmt_dense.data.checks.bands import measure_pixels
from cmt_dense.data.media.pixels import PLAIN
from cmt_dense.errors import UserError
from cmt_dense.flags.commands import TrainOptions
from cmt_dense.runs.record import Note, RunRecord, Setup
from cmt_dense.tasks import task_of
from cmt_dense.tasks.bands import use_pixels


def fit_pixels(setup: Setup, options: TrainOptions, start: RunRecord, is_resumed: bool) -> None:
    """`start` is of the checkpoint that the run starts from."""
    cfg, record = setup.cfg, setup.record
    split, earlier = task_of(cfg).split_of(cfg, "train"), start.over(record).pixels
    if split is None and options.bands:
        raise UserError("--bands needs --data")
    if is_resumed or split is None or (earlier != PLAIN and not (options.data or options.bands)):
        picked = tuple(number - 1 for number in options.bands or ())
        record.pixels = replace(earlier, bands=picked or earlier.bands)
    else:
        # Weights know only the bands that they were trained on.
        numbers = options.bands or [band + 1 for band in earlier.bands]
        record.pixels = measure_pixels(split.files(), numbers, not options.skip_image_check)
    if earlier.channels not in (3, record.pixels.channels):
        raise UserError(f"--bands: the model that the run starts from takes {earlier.channels}")
    dropped = use_pixels(cfg, record.pixels)
    if record.pixels != PLAIN:
        without = f". {', '.join(dropped)} is left out, since it needs RGB" * bool(dropped)
        setup.notes.append(Note(record.pixels.describe() + without, logging.INFO))
