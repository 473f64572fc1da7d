"""Fits a config to its checked training data, so that no inherited constant spoils the result."""

import logging
import math

from mmengine import dist
from mmengine.device import get_device

from cmt_dense.data.invariance import AUGMENTATIONS, FLIPS, unsafe_augmentations
from cmt_dense.errors import UserError
from cmt_dense.options.commands import TrainOptions
from cmt_dense.runner.runner import has_stock_loop
from cmt_dense.runs.config_tree import dicts_in, type_name
from cmt_dense.runs.record import Facts, Note, Setup
from cmt_dense.tasks.augmentation import augmentations_in, leave_out
from cmt_dense.tasks.data import data_of
from cmt_dense.tasks.data.base import is_benchmark
from cmt_dense.training.configure import set_learning_rate

_KEY = "unsafe_augmentations"
_FEWEST_STEPS = 50  # in an epoch on data of the user's own
_TITLES = {
    "horizontal": "left-right flips",
    "vertical": "upside-down flips",
    "diagonal": "half turns",
    "scale": "random scales",
    "position": "random crops",
    "colour": "colour changes",
}


def fit_to_data(setup: Setup, options: TrainOptions, resumed: Facts | None) -> None:
    """Fits the batch, the augmentations and the model. A `resumed` run repeats what it chose."""
    cfg = setup.cfg
    data = data_of(cfg)
    if resumed is None or (resumed.cfg is not None and resumed.cfg.get("benchmark")):
        _fit_batch(setup, options, resumed)
    if data.split_of(cfg, "train") is None:
        return
    # A run that began without these changes must go on without them.
    is_fitted = resumed is None or resumed.record.unsafe_augmentations is not None
    if is_fitted and not is_benchmark(cfg):
        _fit_augmentations(setup, options, resumed)
        data.lift_filters(cfg)
    data.fit_to_data(setup, is_resumed=resumed is not None)


def _fit_augmentations(setup: Setup, options: TrainOptions, resumed: Facts | None) -> None:
    cfg = setup.cfg
    record = setup.record
    used = augmentations_in(cfg)
    is_stored = record.run_size is not None and _KEY not in (options.cfg_options or ())
    given = record.unsafe_augmentations
    given = [given] if isinstance(given, str) else given
    if odd := {*(given or ())} - {*AUGMENTATIONS}:
        raise UserError(f"{_KEY}: takes some of {', '.join(AUGMENTATIONS)}, and not {min(odd)}")
    reasons: dict[str, str] = {}
    if given is None and resumed is not None:
        given = resumed.record.unsafe_augmentations
    elif given is None or (is_stored and resumed is None):
        classes, samples = data_of(cfg).training_samples(cfg)
        reasons = unsafe_augmentations(samples, classes, record.pixels, used)
        lines = [f"Training without {_TITLES[name]}, since {why}" for name, why in reasons.items()]
        if kept := [_TITLES[name] for name in FLIPS if name in used - {*reasons}]:
            lines.append(f"Training with {', '.join(kept)}, which change no label of this data")
        setup.notes += [Note(line, logging.INFO, is_shown=True) for line in lines]
    record.unsafe_augmentations = list(dict.fromkeys([*(given or ()), *reasons]))
    leave_out(cfg, record.unsafe_augmentations)


def _fit_batch(setup: Setup, options: TrainOptions, resumed: Facts | None) -> None:
    """Gives a benchmark's config the batch that its rate is meant for, on any number of devices."""
    cfg = setup.cfg
    record = setup.record
    processes = dist.get_world_size()
    scaling = cfg.get("auto_scale_lr") or {}
    wanted = scaling.get("base_batch_size")
    is_chosen = bool(options.batch_size or scaling.get("enable"))
    is_chosen |= "train_dataloader.batch_size" in (options.cfg_options or ())
    is_chosen |= cfg.optim_wrapper.get("accumulative_counts", 1) > 1
    if is_chosen:
        record.recipe_devices = None
    elif record.run_size is None and cfg.get("benchmark") and wanted and has_stock_loop(cfg):
        at_once = min(cfg.train_dataloader.get("batch_size", 1), max(1, wanted // processes))
        devices = round(wanted / at_once)
        if (split := data_of(cfg).split_of(cfg, "train")) is not None:
            steps = 1 if is_benchmark(cfg) else _FEWEST_STEPS
            devices = min(devices, len(split.files()) // (steps * at_once))
        cfg.train_dataloader.batch_size = at_once
        record.recipe_devices = max(devices, processes)
        _fit_rate(setup, options, wanted)
    if record.recipe_devices and record.recipe_devices < processes:
        if resumed is not None:
            raise UserError(
                f"{cfg.work_dir}: each step has {record.recipe_devices} batches, so the run cannot "
                f"resume on {processes} processes"
            )
        record.recipe_devices = processes


def _fit_rate(setup: Setup, options: TrainOptions, wanted: int) -> None:
    """Fits the rate to a batch that is not the recipe's, and says what each step takes."""
    cfg = setup.cfg
    batch = cfg.train_dataloader.batch_size * setup.record.recipe_devices
    text = f"Each step learns from {batch} images"
    if (parts := parts_of_step(setup, dist.get_world_size())) > 1:
        text += f", which pass through a device in {parts} parts"
    is_rate_chosen = options.lr or any(key.endswith(".lr") for key in options.cfg_options or ())
    if batch != wanted and not is_rate_chosen:
        # The square root is the rule for Adam's kind of optimizer.
        rate = cfg.optim_wrapper.optimizer.lr * math.sqrt(batch / wanted)
        set_learning_rate(cfg, rate)
        text += f". The recipe is for {wanted}, so its learning rate becomes {rate:.2g}"
    if parts > 1 or batch != wanted:
        setup.notes.append(Note(text, logging.INFO, is_shown=True))


def parts_of_step(setup: Setup, processes: int) -> int:
    """Returns in how many passes a process takes its share of each step."""
    record = setup.record
    is_synced = any(type_name(part) == "SyncBN" for part in dicts_in(setup.cfg.model))
    if is_synced and processes == 1 and get_device() == "cuda" and not record.accumulate:
        return 1  # SyncBN means statistics of the whole batch. The loop splits what does not fit
    return math.ceil(record.batches_per_step(processes) / processes) * (record.accumulate or 1)
