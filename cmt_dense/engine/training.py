"""Trains a config."""

import errno
import logging
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.config import Config

from cmt_dense.compat.checkpoint import is_url
from cmt_dense.data.choice import HoldoutOptions
from cmt_dense.data.holdout import Holdout
from cmt_dense.data.image_check import LEAK
from cmt_dense.data.once import reading_once
from cmt_dense.data.split import Split
from cmt_dense.engine import anchors, ranks, work_dir
from cmt_dense.engine.accumulation import set_accumulate
from cmt_dense.engine.checkpoints import take_over_checkpoints
from cmt_dense.engine.config_tree import load_config
from cmt_dense.engine.data_checks import Note, check_config_data, split_of, write_split
from cmt_dense.engine.data_options import forget_classes, require_data, set_data
from cmt_dense.engine.epochs import set_epochs
from cmt_dense.engine.finetuning import FineTuneHook, set_finetune
from cmt_dense.engine.hooks import MetricsFileHook, PlotHook
from cmt_dense.engine.image_size import set_image_size
from cmt_dense.engine.loops import ResumableLoop
from cmt_dense.engine.max_objects import set_max_objects
from cmt_dense.engine.record import Record
from cmt_dense.engine.resuming import checkpoint_to_resume, require_resumable, require_same_run
from cmt_dense.engine.runner import Runner, build_runner, has_stock_loop
from cmt_dense.engine.schedule import fit_runner_schedule
from cmt_dense.engine.stored_config import dump_config
from cmt_dense.engine.time_budget import TimeBudget
from cmt_dense.engine.training_options import (
    enable_lr_scaling,
    forget_pretrained,
    set_amp,
    set_pretrained,
)
from cmt_dense.errors import UserError


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The flags of `cmt-dense train`. None leaves the config as it is."""

    work_dir: Path | None = None
    data: Path | None = None
    classes: Sequence[str] | None = None
    ignore_index: int | None = None
    val_share: float | None = None
    split_seed: int | None = None
    skip_image_check: bool = False
    max_objects: int | None = None
    pretrained: str | None = None
    finetune: str | None = None
    epochs: int | None = None
    max_time: float | None = None  # seconds
    batch_size: int | None = None
    accumulate: int | None = None
    image_size: Sequence[int] | None = None
    seed: int | None = None
    amp: str | None = None
    auto_scale_lr: bool = False
    resume: str | None = None  # "auto" or a checkpoint
    launcher: str = "none"
    cfg_options: Mapping[str, Any] = field(default_factory=dict)


class _Plan(NamedTuple):
    """What the first process decides for all of them."""

    cfg: Config
    stock_length: dict[str, Any]  # the train_cfg that the config's schedule was written for
    checkpoint: str | None  # to resume
    record: Record
    notes: list[Note]


def train(
    config: str | Path, options: TrainOptions, started: float | None = None
) -> tuple[Path, dict[str, Any]]:
    """Returns the work directory and the last evaluation's figures.

    `max_time` counts from `started`, a reading of `time.monotonic`; by default, from now.
    """
    started = started or time.monotonic()
    cfg = _load(config, options)
    folder = Path(cfg.work_dir)
    ranks.join(cfg.launcher, cfg.get("env_cfg"))
    with _explaining_shortage(folder), ExitStack() as held:
        with reading_once():
            plan = ranks.from_first(lambda: _plan(cfg, options, held))
            runner = _build(plan, options, started)
        held.callback(runner.visualizer.close)
        metrics, plot = MetricsFileHook(), PlotHook()
        for hook in (metrics, plot):
            runner.register_hook(hook, priority="LOWEST")
        try:
            runner.train()
        finally:
            plot.draw(runner)
    if any(LEAK in note.text for note in plan.notes):
        runner.logger.warning("Some val images are also in train, so these figures are too good")
    return folder, metrics.latest or {}


def configure(config: str | Path, options: TrainOptions) -> Config:
    """The config with all options applied but `epochs` and `resume`."""
    cfg = _load(config, options)
    _apply(cfg, options, Record())
    return cfg


def _load(config: str | Path, options: TrainOptions) -> Config:
    cfg = load_config(config, options.cfg_options)
    if not cfg.get("train_cfg"):
        raise UserError(f"{config}: has no train_cfg, so it cannot train")
    cfg.launcher = options.launcher
    default = cfg.get("work_dir") or Path("work_dirs", Path(cfg.filename).stem)
    cfg.work_dir = str(options.work_dir or default)
    if options.finetune is not None:
        if options.pretrained is not None:
            raise UserError("--finetune gives the backbone its weights, so leave out --pretrained")
        set_finetune(cfg, options.finetune)
    return cfg


def _apply(cfg: Config, options: TrainOptions, record: Record) -> None:
    if options.finetune is not None and options.data is not None:
        forget_classes(cfg)
    recorded = record.holdout or Holdout.from_config(cfg.get("holdout"))
    holdout = HoldoutOptions(options.split_seed, options.val_share, recorded)
    splits = {"train": "train", "val": "val", "test": "val"}
    set_data(cfg, options.data, splits, options.classes, options.ignore_index, holdout=holdout)
    if options.pretrained is not None:
        set_pretrained(cfg, options.pretrained)
    if options.batch_size is not None:
        cfg.train_dataloader.batch_size = options.batch_size
    if options.accumulate is not None:
        set_accumulate(cfg, options.accumulate)
    if options.max_time is not None:
        cfg.max_time = options.max_time
    if options.max_objects is not None:
        set_max_objects(cfg, options.max_objects)
    if options.image_size is not None:
        set_image_size(cfg, options.image_size)
    if options.seed is not None:
        cfg.randomness = {**cfg.get("randomness", {}), "seed": options.seed}
    if options.amp is not None:
        set_amp(cfg, options.amp)
    if options.auto_scale_lr:
        enable_lr_scaling(cfg)
    if any("anchor_generator" in key for key in options.cfg_options):
        cfg.fit_anchors = False
    else:
        anchors.use_anchors(cfg, record.setting("fitted_anchors"))
    if (cfg.get("max_time") or cfg.get("accumulate")) and not has_stock_loop(cfg):
        raise UserError("--max-time and --accumulate need one of mmengine's two training loops")


def _plan(cfg: Config, options: TrainOptions, held: ExitStack) -> _Plan:
    checkpoint = checkpoint_to_resume(cfg, options.resume)
    source = checkpoint or cfg.get("load_from")
    # mmengine resolves sources such as open-mmlab:// by itself.
    is_readable = source and ("://" not in str(source) or is_url(source))
    record = Record.of(source) if is_readable else Record()
    if checkpoint is not None:
        require_resumable(checkpoint, record)
    _apply(cfg, options, record)
    if cfg.get("randomness", {}).get("seed") is None:
        seed = record.meta.get("seed") if checkpoint else None
        seed = secrets.randbelow(2**31) if seed is None else int(seed)
        cfg.randomness = {**cfg.get("randomness", {}), "seed": seed}
    stock_length = dict(cfg.train_cfg)
    if options.epochs is not None:
        set_epochs(cfg, options.epochs)

    require_data(cfg, ["train", "val"])
    notes = check_config_data(cfg, ["train", "val"], images=not options.skip_image_check)
    if isinstance(split := split_of(cfg, "train"), Split):
        sizes = anchors.object_sizes(cfg, split.read())
        if cfg.get("fit_anchors") and not checkpoint and (text := anchors.fit_anchors(cfg, sizes)):
            notes.append(Note(text, logging.INFO))
        notes += map(Note, anchors.size_warnings(cfg, sizes))

    held.enter_context(work_dir.claimed(Path(cfg.work_dir)))
    if checkpoint_to_resume(cfg, options.resume) != checkpoint:
        raise UserError(f"{cfg.work_dir}: another training has just written there")
    return _Plan(cfg, stock_length, checkpoint, record, notes)


def _build(plan: _Plan, options: TrainOptions, started: float) -> Runner:
    cfg, checkpoint = plan.cfg, plan.checkpoint
    # A copy for this one start. The stored config stays that of the whole run.
    start = deepcopy(cfg)
    start.update(resume=checkpoint is not None, load_from=checkpoint or cfg.get("load_from"))
    if start.load_from:
        forget_pretrained(start)  # the checkpoint has the weights, so fetch nothing
    checkpoints = take_over_checkpoints(start) if has_stock_loop(cfg) else None
    runner = build_runner(start)
    loop = runner.train_loop
    if "max_epochs" in cfg.train_cfg and (options.epochs is not None or options.data is not None):
        cfg.param_scheduler = fit_runner_schedule(runner, plan.stock_length)
    cfg.run_size = {"images": len(loop.dataloader.dataset), "processes": runner.world_size}
    if checkpoint is not None:
        require_same_run(cfg, checkpoint, plan.record)
    elif start.load_from:
        runner.register_hook(FineTuneHook(start.load_from))
    runner.val_loop  # noqa: B018 (built now, while the annotations are still parsed)

    if checkpoints is not None:
        runner.register_hook(checkpoints)
    if isinstance(loop, ResumableLoop):
        progress = plan.record.ours if checkpoint else {}
        loop.checkpoints, loop.position = checkpoints, progress.get("position", 0)
        loop.saved = Path(checkpoint) if checkpoint else None
        if cfg.get("max_time"):
            loop.budget = TimeBudget(cfg.max_time, started - progress.get("seconds", 0))
    runner.stored_config = dump_config(cfg, Path(cfg.work_dir))
    if runner.rank == 0:
        work_dir.write_run_config(Path(cfg.work_dir), cfg)
        write_split(cfg, Path(cfg.work_dir))
    for note in plan.notes:
        runner.logger.log(note.level, note.text)
    return runner


@contextmanager
def _explaining_shortage(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        has_run = work_dir.holds_run(folder)
        kept = f"{work_dir.last_checkpoint(folder)} is intact. " if has_run else ""
        raise UserError(
            f"{folder}: cannot be written ({error.strerror}). {kept}Free some space, and repeat "
            "the command with --resume"
        ) from error
    except torch.OutOfMemoryError as error:
        raise UserError(
            "the device ran out of memory. Split each batch with --accumulate N, or try --amp or "
            f"--cfg-options model.backbone.with_cp=True. PyTorch says: {error}"
        ) from error
