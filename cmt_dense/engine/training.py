"""Trains a config."""

import errno
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config

from cmt_dense.compat.checkpoint import is_url
from cmt_dense.compat.device_choice import running_on
from cmt_dense.data.image_check import LEAK
from cmt_dense.data.once import reading_once
from cmt_dense.data.split import Split
from cmt_dense.engine import anchors, ranks, work_dir
from cmt_dense.engine.checkpoints import take_over_checkpoints
from cmt_dense.engine.config_tree import loading_warnings
from cmt_dense.engine.data_checks import Note, check_config_data, split_of, write_split
from cmt_dense.engine.data_facts import record_facts
from cmt_dense.engine.data_options import require_data
from cmt_dense.engine.devices import device_for_run
from cmt_dense.engine.epochs import set_epochs
from cmt_dense.engine.finetuning import FineTuneHook
from cmt_dense.engine.hooks import MetricsFileHook, PlotHook
from cmt_dense.engine.lineage import INHERITED_LEAK, check_lineage, write_lineage
from cmt_dense.engine.loops import ResumableLoop
from cmt_dense.engine.record import Record
from cmt_dense.engine.resuming import checkpoint_to_resume, record_to_resume, require_same_run
from cmt_dense.engine.runner import Runner, build_runner, has_stock_loop
from cmt_dense.engine.schedule import fit_runner_schedule
from cmt_dense.engine.stored_config import dump_config
from cmt_dense.engine.time_budget import TimeBudget, describe_left_out
from cmt_dense.engine.training_config import (
    TrainOptions,
    apply_options,
    configure,
    load_for_training,
)
from cmt_dense.engine.training_options import forget_pretrained
from cmt_dense.errors import UserError
from cmt_dense.failures import first_line, is_out_of_memory

__all__ = ["TrainOptions", "configure", "train"]

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Outcome(NamedTuple):
    folder: Path
    metrics: dict[str, Any]  # of the last evaluation
    caveats: list[str]  # what a reader of those figures must know


class _Plan(NamedTuple):
    """What the first process decides for all of them."""

    cfg: Config
    stock_length: dict[str, Any]  # the train_cfg that the config's schedule was written for
    checkpoint: str | None  # to resume
    record: Record
    notes: list[Note]


def train(config: str | Path, options: TrainOptions, started: float | None = None) -> Outcome:
    """`max_time` counts from `started`, a reading of `time.monotonic`; by default, from now."""
    started = started or time.monotonic()
    cfg = load_for_training(config, options)
    folder = Path(cfg.work_dir)
    with _explaining_shortage(folder), ExitStack() as held:
        held.enter_context(running_on(device_for_run(options.device, cfg, cfg.launcher)))
        ranks.join(cfg.launcher, cfg.get("env_cfg"))
        held.enter_context(ranks.stopping_together())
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
    caveats = [text for text in loading_warnings(cfg) if text.startswith("--cfg-options")]
    if any(kind in note.text for note in plan.notes for kind in (LEAK, INHERITED_LEAK)):
        caveats.append("The model was trained on some val images, so these figures are too good")
        runner.logger.warning(caveats[-1])
    if left_out := getattr(runner.train_loop, "left_out", 0):
        caveats.append(describe_left_out(left_out, runner.max_iters))
    return Outcome(folder, metrics.latest or {}, caveats)


def _plan(cfg: Config, options: TrainOptions, held: ExitStack) -> _Plan:
    checkpoint = checkpoint_to_resume(cfg, options.resume)
    source = checkpoint or cfg.get("load_from")
    # mmengine resolves sources such as open-mmlab:// by itself.
    is_readable = source and ("://" not in str(source) or is_url(source))
    if checkpoint is not None:
        record = record_to_resume(checkpoint)
    else:
        record = Record.of(source) if is_readable else Record()
    apply_options(cfg, options, record)
    if cfg.get("randomness", {}).get("seed") is None:
        seed = record.meta.get("seed") if checkpoint else None
        seed = secrets.randbelow(2**31) if seed is None else int(seed)
        cfg.randomness = {**cfg.get("randomness", {}), "seed": seed}
    stock_length = dict(cfg.train_cfg)
    if options.epochs is not None:
        set_epochs(cfg, options.epochs)

    require_data(cfg, ["train", "val"])
    notes = list(map(Note, loading_warnings(cfg)))
    notes += check_config_data(cfg, ["train", "val"], images=not options.skip_image_check)
    if not options.skip_image_check:
        notes += check_lineage(cfg, source, record)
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
    record_facts(cfg, loop.dataloader.dataset)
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
        loop.left_out = progress.get("left_out", 0)
        loop.device_flags = ("--device", options.device) if options.device else ()
        if cfg.get("max_time"):
            loop.budget = TimeBudget(cfg.max_time, started - progress.get("seconds", 0))
    runner.stored_config = dump_config(cfg, Path(cfg.work_dir))
    if runner.rank == 0:
        work_dir.write_run_config(Path(cfg.work_dir), cfg)
        write_split(cfg, Path(cfg.work_dir))
        if not options.skip_image_check:
            write_lineage(cfg, start.load_from, plan.record)
    for note in plan.notes:
        runner.logger.log(note.level, note.text)
    return runner


@contextmanager
def _explaining_shortage(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and not isinstance(error, UserError):
            raise UserError(
                "the device ran out of memory. Split each batch with --accumulate N, or try --amp, "
                "a smaller --image-size or --cfg-options model.backbone.with_cp=True "
                f"({first_line(error)})"
            ) from error
        if not isinstance(error, OSError) or error.errno not in _FULL_DISK:
            raise
        has_run = work_dir.holds_run(folder)
        kept = f"{work_dir.last_checkpoint(folder)} is intact. " if has_run else ""
        raise UserError(
            f"{folder}: cannot be written ({error.strerror}). {kept}Free some space, and repeat "
            "the command with --resume"
        ) from error
