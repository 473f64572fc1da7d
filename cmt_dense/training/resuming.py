"""Finds the checkpoint to resume, and checks that the run's settings have not changed."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.logging import print_log

from cmt_dense.compat.checkpoint import DamagedCheckpoint
from cmt_dense.errors import UserError
from cmt_dense.options.wording import invocation
from cmt_dense.run_files import RUN_FILE, last_checkpoint, numbered_checkpoints
from cmt_dense.runs import work_dir
from cmt_dense.runs.config_tree import dicts_in
from cmt_dense.runs.record import Facts, RunSize, Setup
from cmt_dense.runs.run import read_facts

# Backbone settings that a resumed run may change.
_FREE = ("init_cfg", "with_cp")
_LENGTHS = ("max_epochs", "max_iters")
_FEW_IMAGES = 0.05  # the set may change by this share, so a bad image can be removed


def checkpoint_to_resume(cfg: Config, asked: object) -> str | None:
    folder = Path(cfg.work_dir)
    resume = str(asked) if asked else None
    if resume is None and cfg.get("resume"):
        resume = cfg.get("load_from") or "auto"
    if resume == "auto":
        # As in mmdet, a job script may always pass --resume, its first start included.
        resume = str(last_checkpoint(folder)) if work_dir.holds_run(folder) else None
    elif resume is not None and Path(resume).is_dir():
        resume = str(last_checkpoint(Path(resume)))
    is_own = resume is not None and Path(resume).resolve().parent == folder.resolve()
    if work_dir.holds_run(folder) and not is_own:
        raise UserError(
            f"{folder}: already holds a run. Continue it with --resume, or pass another --work-dir"
        )
    return resume


def read_resumable(checkpoint: str) -> Facts:
    try:
        info = read_facts(checkpoint)
    except DamagedCheckpoint as error:
        raise UserError(f"{error}. {_recovery_advice(Path(checkpoint))}") from error
    if "iter" not in info.meta or "best" in info.progress:
        raise UserError(
            f"{checkpoint}: holds weights, but not the state of a run to resume. "
            "To start a new run from them, pass --finetune"
        )
    return info


def _recovery_advice(damaged: Path) -> str:
    intact = {}
    for path in numbered_checkpoints(damaged.parent):
        with suppress(UserError):
            intact[read_facts(path).meta.get("iter", 0)] = path
    if not intact:
        return "No other checkpoint of the run can be resumed"
    step = max(intact)
    command = invocation("train", damaged.parent, resume=intact[step])
    return f"{intact[step].name}, of step {step}, is intact. To go on:\n  {command}"


def require_same_run(setup: Setup, size: RunSize, start: Facts) -> None:
    """Raises if the settings differ from those of the run that is being resumed.

    A checkpoint restores its own schedule, and a forgotten flag would silently change the run.
    """
    folder = Path(start.source).parent
    stored = None if start.cfg is None else Setup(start.cfg, start.record)
    if stored is None and (folder / RUN_FILE).is_file():
        stored = Setup.of(work_dir.read_run_config(folder))
    if stored is None:
        return
    now, before = (_identity(each, setup.cfg, size) for each in (setup, stored))
    old = (stored.record.run_size or size)["images"]
    new = size["images"]
    if abs(new - old) > _FEW_IMAGES * old:
        now["training set"] = new
        before["training set"] = old
    elif new != old:
        message = f"The run began on {old} training images, and goes on with {new}"
        print_log(message, "current", level=logging.WARNING)
    if changed := [name for name in now if now[name] != before[name]]:
        raise UserError(
            f"{folder}: cannot resume with another {', '.join(changed)}. Repeat the run's "
            f"options, or use `{invocation('train', folder, resume=True)}`. To train further on a "
            f"new schedule, start a new run with --finetune {folder}"
        )


def _identity(setup: Setup, current: Config, size: RunSize) -> dict[str, Any]:
    """Returns the settings that must not change on resuming, by their names in the message.

    What a stored config does not record is taken from `current` and `size`.
    """
    cfg = setup.cfg
    size = setup.record.run_size or size
    backbone = cfg.model.get("backbone", {})
    data = list(dicts_in(cfg.train_dataloader))
    seed = cfg.get("randomness", {}).get("seed")
    scales_rate = bool((cfg.get("auto_scale_lr") or {}).get("enable"))
    return {
        "class list": [part for part in data if "classes" in part],
        "image size or augmentation": [part["pipeline"] for part in data if "pipeline" in part],
        "schedule": [cfg.get("param_scheduler"), *map(cfg.train_cfg.get, _LENGTHS)],
        "total batch size": cfg.train_dataloader.get("batch_size", 1)
        * setup.record.batches_per_step(size["processes"]),
        "val split": setup.record.holdouts,
        "--tile or --bands": [setup.record.tile, setup.record.pixels.bands],
        "seed": current.randomness["seed"] if seed is None else seed,
        "optimizer": [cfg.optim_wrapper.get("optimizer"), scales_rate],
        "backbone": {name: value for name, value in backbone.items() if name not in _FREE},
    }
