"""`cmt-dense train`: prepares a run, builds its Runner, trains, and prints the results."""

import errno
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from cmt_dense.compat.checkpoint import is_url
from cmt_dense.console import say
from cmt_dense.data.cache import reading_once
from cmt_dense.errors import UserError, first_line, is_out_of_memory
from cmt_dense.options.commands import TrainOptions
from cmt_dense.options.wording import has_command_line, invocation, takes, worded
from cmt_dense.run_files import last_checkpoint
from cmt_dense.runner.checkpoints import take_over_checkpoints
from cmt_dense.runner.distributed import from_rank_zero
from cmt_dense.runner.hooks import MetricsFileHook, PlotHook, better_earlier_score
from cmt_dense.runner.loops import ResumableLoop
from cmt_dense.runner.runner import Runner, has_stock_loop
from cmt_dense.runner.scope import RunScope, conclude
from cmt_dense.runner.steps import keeping_freed_memory
from cmt_dense.runner.time_budget import TimeBudget, describe_if_short, describe_left_out
from cmt_dense.runs import work_dir
from cmt_dense.runs.record import Facts, Note, Progress, RunSize, Setup
from cmt_dense.runs.run import Run, read_facts
from cmt_dense.runs.stored_config import dump_config
from cmt_dense.tasks import task_of
from cmt_dense.tasks.building import forget_pretrained
from cmt_dense.tasks.data import check_config_data, check_pixels, data_of, write_split
from cmt_dense.tasks.data.lineage import check_lineage, write_lineage
from cmt_dense.training.configure import (
    apply_options,
    fit_pixels,
    holding_windows,
    set_patience,
    training_data,
)
from cmt_dense.training.fitting import fit_to_data, parts_of_step
from cmt_dense.training.plan import USUAL_SECONDS, describe_plan, make_plan
from cmt_dense.training.recipes import is_automatic, load_for_training
from cmt_dense.training.resuming import checkpoint_to_resume, read_resumable, require_same_run
from cmt_dense.training.schedule import (
    describe_warm_up,
    evaluate_now_and_then,
    fit_runner_schedule,
    length_of_schedule,
    set_epochs,
)
from cmt_dense.training.weights import FineTuneHook

_MOST_START_UP_SECONDS = 10
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Prepared(NamedTuple):
    """What the first process decides for all of them."""

    setup: Setup
    options: TrainOptions  # with the plan's choices
    stock_length: dict[str, Any]  # the train_cfg that the config's schedule was written for
    start: Facts
    is_resumed: bool
    split_to_test: str | None  # val has chosen best.pth and the threshold, so test is the fairer


@takes(TrainOptions)
def train(options: TrainOptions) -> Run:
    """Trains a model, as `cmt-dense train` does. The keywords are that command's flags.

    `config` is a config file, the name of a shipped config, or a work directory to resume. Without
    one, `data` tells the task, and the model and its schedule are chosen to suit the data, the
    device and `max_time`. Without `work_dir`, each call gets a new folder under work_dirs/.
    """
    return run_training(options, start_of_command())


def start_of_command() -> float:
    # In a new process, the processor time so far is what the imports took.
    start_up = min(time.process_time(), _MOST_START_UP_SECONDS) if has_command_line() else 0
    return time.monotonic() - start_up


def run_training(options: TrainOptions, started: float, next_step: str | None = None) -> Run:
    """Runs a training, with --max-time counted from `started`.

    `next_step` is the command to suggest at the end.
    """
    with RunScope(options) as scope:
        with reading_once():
            setup = load_for_training(options)
            scope.enter_context(_explaining_shortage(Path(setup.cfg.work_dir)))
            scope.join(setup.cfg)
            prepared = from_rank_zero(lambda: _prepare(setup, options, scope, started))
            runner = _build(prepared, scope, started)
        metrics = MetricsFileHook()
        plot = PlotHook()
        for hook in (metrics, plot):
            runner.register_hook(hook, priority="LOWEST")
        scope.report(runner, prepared.setup.notes)
        try:
            with keeping_freed_memory():
                runner.train()
        finally:
            plot.draw(runner)
        return _finish(runner, prepared, metrics.latest, next_step)


def _finish(
    runner: Runner, prepared: _Prepared, metrics: dict[str, Any], next_step: str | None
) -> Run:
    setup = prepared.setup
    loop = runner.train_loop
    lines = []
    caveats = [note.text for note in dict.fromkeys(setup.notes) if note.is_caveat]
    if (left_out := getattr(loop, "left_out", 0)) and not setup.record.fills_time:
        caveats.append(describe_left_out(left_out, runner.max_iters))
    if short := describe_if_short(runner.iter, task_of(setup.cfg).is_weak(metrics)):
        caveats.insert(0, short)
    run = Run(Path(setup.cfg.work_dir), metrics=metrics, warnings=list(map(worded, caveats)))
    if isinstance(loop, ResumableLoop) and loop.is_out_of_patience():
        lines.append(f"Stopped early, after {loop.patience} evaluation(s) without a better score")
        runner.logger.info(lines[-1])
    score = better_earlier_score(runner)
    best = run.best_checkpoint if score else None
    if best:
        lines.append(f"An earlier evaluation scored better, {score}: see {best}")
    lines += [
        f"Results are in {run.work_dir}",
        f"Next: {next_step or invocation('test', best or run, split=prepared.split_to_test)}",
    ]
    conclude(setup.cfg, metrics, caveats, lines)
    return run


def _prepare(setup: Setup, options: TrainOptions, held: ExitStack, started: float) -> _Prepared:
    """Reads the data, plans, applies the options, checks the data, and claims the folder."""
    cfg = setup.cfg
    work_dir.require_free(Path(cfg.work_dir))
    checkpoint = checkpoint_to_resume(cfg, options.resume)
    source = cfg.get("load_from")
    # mmengine resolves sources such as open-mmlab:// by itself.
    is_readable = source and ("://" not in str(source) or is_url(source))
    if checkpoint is not None:
        start = read_resumable(checkpoint)
    else:
        start = read_facts(source) if is_readable else Facts()
    stock_length = dict(cfg.train_cfg) if checkpoint else length_of_schedule(setup)
    dataset = training_data(setup, options, start.record)
    if dataset is not None and is_automatic(options, setup, checkpoint is not None):
        deadline = started + float(options.max_time or USUAL_SECONDS)
        plan = make_plan(setup, options, dataset, deadline)
        say(describe_plan(plan, None if options.finetune else Path(cfg.filename).stem, options))
        setup.record.plan = list(plan.reasons)
        setup.record.fills_time = options.epochs is None or None
        options = plan.applied_to(options)
        setup.record.max_time = None  # a run to fine-tune has its own
    apply_options(setup, options, dataset, start.record)
    if cfg.get("randomness", {}).get("seed") is None:
        seed = start.meta.get("seed") if checkpoint else None
        seed = secrets.randbelow(2**31) if seed is None else int(seed)
        cfg.randomness = {**cfg.get("randomness", {}), "seed": seed}
    if options.epochs is not None:
        set_epochs(cfg, options.epochs)
    if options.finetune and setup.record.fills_time and not (checkpoint or setup.record.patience):
        evaluate_now_and_then(cfg)  # the intervals are those of the earlier run's length
    if options.patience is not None:
        set_patience(setup, options)
    check_config_data(setup, ["train", "val"], images=not options.skip_image_check)
    fit_pixels(setup, options, start.record, is_resumed=checkpoint is not None)
    check_pixels(setup, ["train", "val"], images=not options.skip_image_check)
    if not options.skip_image_check:
        setup.notes += data_of(cfg).size_warnings(setup) + check_lineage(cfg, start)
    fit_to_data(setup, options, start if checkpoint else None)
    held.enter_context(work_dir.claimed(Path(cfg.work_dir)))
    if checkpoint_to_resume(cfg, options.resume) != checkpoint:
        raise UserError(f"{cfg.work_dir}: another training has just written there")
    held.enter_context(holding_windows(setup))
    return _Prepared(
        setup, options, stock_length, start, checkpoint is not None, _test_split(setup)
    )


def _test_split(setup: Setup) -> str | None:
    if data := setup.record.data:
        with suppress(UserError):  # `test` will say what is wrong with it
            split = data_of(setup.cfg).labels.find(data).get("test")
            return "test" if split and split.files(labelled=True) else None
    return None


def _build(prepared: _Prepared, scope: RunScope, started: float) -> Runner:
    setup, options, stock_length, start, is_resumed, _ = prepared
    cfg = setup.cfg
    record = setup.record
    folder = Path(setup.cfg.work_dir)
    # A copy for this one start. The stored config stays that of the whole run.
    now = deepcopy(cfg)
    now.update(resume=is_resumed, load_from=start.source or cfg.get("load_from"))
    if now.load_from:
        forget_pretrained(now)  # the checkpoint has the weights, so fetch nothing
    checkpoints = take_over_checkpoints(now) if has_stock_loop(cfg) else None
    runner = scope.build_runner(now)
    runner.recipe_devices = record.recipe_devices
    loop = runner.train_loop
    if "max_epochs" in cfg.train_cfg and (options.epochs is not None or options.data is not None):
        stock = cfg.get("param_scheduler")
        cfg.param_scheduler = fit_runner_schedule(runner, stock_length)
        warm_up = describe_warm_up(stock, cfg.param_scheduler, runner.max_iters)
        if warm_up and not record.plan:
            setup.notes.append(Note(warm_up, logging.INFO, is_shown=True))
    record.run_size = RunSize(images=len(loop.dataloader.dataset), processes=runner.world_size)
    data_of(cfg).record_facts(setup, loop.dataloader.dataset)
    if is_resumed:
        require_same_run(setup, record.run_size, start)
    elif now.load_from:
        runner.register_hook(FineTuneHook(now.load_from, start.metainfo.get("classes")))
    runner.val_loop  # noqa: B018 (built now, while the annotations are still parsed)
    if record.tile and runner.val_loop is not None:
        runner.score_whole_images("val", record.tile)
    if checkpoints is not None:
        runner.register_hook(checkpoints)
    if isinstance(loop, ResumableLoop):
        progress = start.progress if is_resumed else Progress()
        loop.checkpoints = checkpoints
        loop.position = progress.get("position", 0)
        loop.saved = Path(start.source) if is_resumed else None
        loop.left_out = progress.get("left_out", 0)
        loop.parts = parts_of_step(setup, runner.world_size)
        loop.device = options.device
        loop.patience = record.patience
        if record.max_time:
            loop.budget = TimeBudget(record.max_time, started - progress.get("seconds", 0))
    stored = setup.stored()
    runner.stored_config = dump_config(stored, folder)
    if runner.rank == 0:
        work_dir.write_run_config(folder, stored)
        write_split(setup, folder)
        if not options.skip_image_check:
            write_lineage(cfg, start)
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
        kept = f"{last_checkpoint(folder)} is intact. " if has_run else ""
        raise UserError(
            f"{folder}: cannot be written ({error.strerror}). {kept}Free some space, and repeat "
            "the command with --resume"
        ) from error
