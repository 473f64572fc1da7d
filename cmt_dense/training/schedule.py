"""Fits a run's loop and learning-rate schedule to its length."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.config import Config

from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import dicts_in, listed, type_name
from cmt_dense.runs.record import Setup

Scheduler = dict[str, Any]

MAX_WARM_UP_SHARE = 0.1
_STRETCHABLE = re.compile(
    r"(Constant|CosineAnnealing|Linear|MultiStep|Poly|QuadraticWarmup|Step)(LR|Momentum)"
)
_WARM_UP_STEPS = 100
_EVALUATIONS = 5


def set_epochs(cfg: Config, epochs: int) -> None:
    loop = cfg.train_cfg
    counts_steps = "max_epochs" not in loop
    if counts_steps and "max_iters" not in loop:
        raise UserError("--epochs needs max_epochs or max_iters in the config's train_cfg")
    ratio = epochs / loop["max_iters" if counts_steps else "max_epochs"]

    def moved(point: int) -> int:
        return max(1, round(point * ratio))

    checkpoints = cfg.get("default_hooks", {}).get("checkpoint") or {}
    for part, name in ((loop, "val_interval"), (checkpoints, "interval")):
        if part.get(name, 1) > 1 and (counts_steps or part.get("by_epoch", True)):
            part[name] = moved(part[name])
    if loop.get("dynamic_intervals"):
        loop.dynamic_intervals = [tuple(map(moved, change)) for change in loop.dynamic_intervals]
    for hook in dicts_in(cfg.get("custom_hooks")):
        if "switch_epoch" in hook:  # RTMDet's last epochs, without mosaics
            hook["switch_epoch"] = moved(hook["switch_epoch"])
    if counts_steps:
        _count_epochs(cfg, checkpoints)
    cfg.train_cfg.max_epochs = epochs


def evaluate_now_and_then(cfg: Config) -> None:
    """Spreads a few evaluations and checkpoints over the epochs."""
    cfg.train_cfg.val_interval = max(1, round(cfg.train_cfg.max_epochs / _EVALUATIONS))
    checkpoints = cfg.get("default_hooks", {}).get("checkpoint") or {}
    if checkpoints.get("by_epoch", True):
        checkpoints["interval"] = cfg.train_cfg.val_interval


def _count_epochs(cfg: Config, checkpoints: Any) -> None:
    loop = cfg.train_cfg
    for name in ("max_iters", "by_epoch", "val_begin"):
        loop.pop(name, None)
    loop.type = "EpochBasedTrainLoop"
    checkpoints["by_epoch"] = True
    cfg.log_processor = {**cfg.get("log_processor", {}), "by_epoch": True}
    (cfg.get("default_hooks", {}).get("logger") or {}).pop("log_metric_by_epoch", None)
    sampler = cfg.train_dataloader.get("sampler", {})
    if type_name(sampler) == "InfiniteSampler":
        sampler["type"] = "DefaultSampler"


def fit_schedule(
    schedulers: Sequence[Mapping[str, Any]], old_epochs: float, epochs: int, steps_per_epoch: int
) -> list[Scheduler]:
    """Returns the schedulers, stretched or shrunk to give the same curve over `epochs` epochs.

    A stretched schedule is counted in steps, since its decay may fall within an epoch. A warm-up
    that the config gives in steps is held to a tenth of the run, or a small data set would end
    before it does.
    """
    total = epochs * steps_per_epoch
    warm_up = next((s["end"] for s in schedulers if _is_warm_up(s)), None)
    fitted_warm_up = None
    if warm_up is not None:
        fitted_warm_up = min(round(warm_up * epochs / old_epochs), int(MAX_WARM_UP_SHARE * total))

    def moved(point: float, by_epoch: bool) -> int:
        if not by_epoch and point == warm_up and fitted_warm_up is not None:
            return fitted_warm_up
        return round(point * (steps_per_epoch if by_epoch else 1) * epochs / old_epochs)

    fitted = []
    for original in schedulers:
        scheduler = dict(original)
        by_epoch = original.get("by_epoch", True)
        touches_warm_up = not by_epoch and warm_up in (original.get("begin"), original.get("end"))
        if epochs == old_epochs and not (touches_warm_up and fitted_warm_up != warm_up):
            fitted.append(scheduler)
            continue
        if not _STRETCHABLE.fullmatch(type_name(scheduler)):
            raise UserError(
                f"cannot fit a {type_name(scheduler)} schedule to {epochs} epochs of this data. "
                "Set param_scheduler and train_cfg.max_epochs in the config"
            )
        begin = original.get("begin", 0)
        end = original.get("end", old_epochs * (1 if by_epoch else steps_per_epoch))
        start = moved(begin, by_epoch)
        scheduler.pop("convert_to_iter_based", None)
        scheduler.update(by_epoch=False, begin=start, end=moved(end, by_epoch))
        # These count from the scheduler's own beginning.
        for field in ("T_max", "step_size"):
            if original.get(field) is not None:
                scheduler[field] = max(1, moved(begin + original[field], by_epoch) - start)
        if "milestones" in original:
            scheduler["milestones"] = [
                max(1, moved(begin + milestone, by_epoch) - start)
                for milestone in original["milestones"]
            ]
        # A ramp of one step would set its starting factor and never lift it.
        if scheduler["end"] - start >= 2:
            fitted.append(scheduler)
    return fitted


def length_of_schedule(setup: Setup) -> dict[str, Any]:
    """Returns the train_cfg that the config's schedule was written for.

    An earlier run may have fitted it to its own number of steps, which other data will not have.
    """
    cfg = setup.cfg
    size = setup.record.run_size
    schedulers = list(dicts_in(cfg.get("param_scheduler")))
    counts_steps = all(not scheduler.get("by_epoch", True) for scheduler in schedulers)
    if not (size and counts_steps and "max_epochs" in cfg.train_cfg):
        return dict(cfg.train_cfg)
    batch = cfg.train_dataloader.get("batch_size", 1) * setup.record.batches_per_step(
        size["processes"]
    )
    return {"max_iters": cfg.train_cfg.max_epochs * math.ceil(size["images"] / batch)}


def fit_runner_schedule(runner: Any, old_length: Mapping[str, Any]) -> Any:
    """Fits a schedule that was written for the train_cfg `old_length`, and returns it."""
    schedulers = runner.cfg.get("param_scheduler") or []
    if isinstance(schedulers, Mapping):
        schedulers = [schedulers]
    steps = len(runner.train_dataloader)
    old_epochs = old_length.get("max_epochs") or old_length["max_iters"] / steps
    fitted = fit_schedule(schedulers, old_epochs, runner.max_epochs, steps)
    if fitted != schedulers:
        runner.cfg.param_scheduler = runner.param_schedulers = fitted or None
        curve = "; ".join(
            f"{s['type']} from {s.get('begin', 0)} to {s.get('end', 'the end')}"
            + (" in epochs" if s.get("by_epoch", True) else "")
            + (f", decaying at {s['milestones']}" if "milestones" in s else "")
            for s in fitted
        )
        runner.logger.info(f"Schedule fitted to {runner.max_iters} steps: {curve or 'constant'}")
    return runner.cfg.get("param_scheduler")


def describe_warm_up(before: Any, after: Any, steps: int) -> str | None:
    """Says so if fitting a schedule to a run of `steps` has shortened its warm-up."""
    old, new = (next((s["end"] for s in listed(x) if _is_warm_up(s)), 0) for x in (before, after))
    if new >= old:
        return None
    return f"The run has {steps:,} steps, so it warms up for {new:,}, and not the config's {old:,}"


def _is_warm_up(scheduler: Mapping[str, Any]) -> bool:
    return (
        type_name(scheduler).startswith(("Linear", "Constant", "QuadraticWarmup"))
        and not scheduler.get("by_epoch", True)
        and scheduler.get("begin", 0) == 0
        and "end" in scheduler
    )


def constant_then_decay(steps: int, decay: float) -> dict[str, Any]:
    """Returns config options for a warm-up, a constant rate, and then a linear decay.

    `decay` is the share of the steps that the decay takes. Until it begins, nothing depends on the
    run's length. So runs can continue one another, with only the last one decaying.
    """
    warm_up = min(_WARM_UP_STEPS, int(MAX_WARM_UP_SHARE * steps))
    start_of_decay = max(warm_up, round(steps * (1 - decay)))
    ramps: list[dict[str, Any]] = [
        {"type": "LinearLR", "start_factor": 0.01, "begin": 0, "end": warm_up},
        {"type": "PolyLR", "power": 1.0, "begin": start_of_decay, "end": steps},
    ]
    # A ramp of one step would set its starting factor and never lift it.
    ramps = [ramp | {"by_epoch": False} for ramp in ramps if ramp["end"] - ramp["begin"] >= 2]
    return {
        "param_scheduler": ramps or None,
        "train_cfg.max_iters": steps,
        "train_cfg.val_interval": steps,
    }
