"""Trains a config."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmt_dense.engine import work_dir
from cmt_dense.engine.config_tree import dicts_in, load_config
from cmt_dense.engine.data_options import require_data, set_data
from cmt_dense.engine.epochs import set_epochs
from cmt_dense.engine.hooks import MetricsFileHook
from cmt_dense.engine.image_size import set_image_size
from cmt_dense.engine.runner import Runner, build_runner
from cmt_dense.engine.schedule import fit_schedule
from cmt_dense.engine.training_options import (
    enable_lr_scaling,
    forget_pretrained,
    set_amp,
    set_pretrained,
)
from cmt_dense.errors import UserError

# Backbone settings that a resumed run may change.
_FREE = ("init_cfg", "with_cp")
_LENGTHS = ("max_epochs", "max_iters")


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The flags of `cmt-dense train`. None leaves the config as it is."""

    work_dir: Path | None = None
    data: Path | None = None
    classes: Sequence[str] | None = None
    ignore_index: int | None = None
    pretrained: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    image_size: Sequence[int] | None = None
    seed: int | None = None
    amp: str | None = None
    auto_scale_lr: bool = False
    resume: str | None = None  # "auto" or a checkpoint
    launcher: str = "none"
    cfg_options: Mapping[str, Any] = field(default_factory=dict)


def train(config: str | Path, options: TrainOptions) -> tuple[Path, dict[str, Any]]:
    """Returns the work directory and the last evaluation's figures."""
    cfg = configure(config, options)
    folder = Path(cfg.work_dir)
    old_length = dict(cfg.train_cfg)
    if options.epochs is not None:
        set_epochs(cfg, options.epochs)
    checkpoint = _checkpoint_to_resume(cfg, folder, options.resume)

    require_data(cfg, ["train", "val"])
    runner = build_runner(_with_start(cfg, checkpoint))
    if "max_epochs" in cfg.train_cfg and (options.epochs is not None or options.data is not None):
        cfg.param_scheduler = _fit_schedule(runner, old_length)
    if checkpoint is not None:
        _check_same_run(cfg, Path(checkpoint).parent)
    if runner.rank == 0:
        work_dir.write_run_config(folder, cfg)

    metrics = MetricsFileHook()
    runner.register_hook(metrics, priority="LOWEST")
    runner.train()
    return folder, metrics.latest or {}


def configure(config: str | Path, options: TrainOptions) -> Config:
    """The config with all options applied but `epochs` and `resume`."""
    cfg = load_config(config, options.cfg_options)
    if not cfg.get("train_cfg"):
        raise UserError(f"{config}: has no train_cfg, so it cannot train")
    cfg.launcher = options.launcher
    default = cfg.get("work_dir") or Path("work_dirs", Path(cfg.filename).stem)
    cfg.work_dir = str(options.work_dir or default)
    splits = {"train": "train", "val": "val", "test": "val"}
    set_data(cfg, options.data, splits, options.classes, options.ignore_index)
    if options.pretrained is not None:
        set_pretrained(cfg, options.pretrained)
    if options.batch_size is not None:
        cfg.train_dataloader.batch_size = options.batch_size
    if options.image_size is not None:
        set_image_size(cfg, options.image_size)
    if options.seed is not None:
        cfg.randomness = {**cfg.get("randomness", {}), "seed": options.seed}
    if options.amp is not None:
        set_amp(cfg, options.amp)
    if options.auto_scale_lr:
        enable_lr_scaling(cfg)
    return cfg


def _checkpoint_to_resume(cfg: Config, folder: Path, resume: str | None) -> str | None:
    if resume is None and cfg.get("resume"):
        resume = cfg.get("load_from") or "auto"
    if resume == "auto":
        # As in mmdet, a job script may always pass --resume, its first start included.
        resume = str(work_dir.last_checkpoint(folder)) if work_dir.holds_run(folder) else None
    elif resume is not None and Path(resume).is_dir():
        resume = str(work_dir.last_checkpoint(Path(resume)))
    is_own = resume is not None and Path(resume).resolve().parent == folder.resolve()
    if work_dir.holds_run(folder) and not is_own:
        raise UserError(
            f"{folder}: already holds a run. Continue it with --resume, or pass another --work-dir"
        )
    return resume


def _with_start(cfg: Config, checkpoint: str | None) -> Config:
    """A copy for this one start. The stored config stays that of the whole run."""
    cfg = deepcopy(cfg)
    cfg.resume = checkpoint is not None
    if checkpoint is not None:
        cfg.load_from = checkpoint
        forget_pretrained(cfg)  # the checkpoint has the weights, so fetch nothing
    return cfg


def _fit_schedule(runner: Runner, old_length: Mapping[str, Any]) -> Any:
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


def _check_same_run(cfg: Config, folder: Path) -> None:
    """A checkpoint restores its own schedule, and a forgotten flag would change the run unseen."""
    if not (folder / work_dir.RUN_FILE).is_file():
        return
    before, now = _identity(work_dir.read_run_config(folder)), _identity(cfg)
    if changed := [name for name in now if now[name] != before[name]]:
        raise UserError(
            f"{folder}: cannot resume with another {', '.join(changed)}. Repeat the run's "
            f"options, or use `train {folder} --resume`. To train further on a new schedule, start "
            "a new run with --cfg-options load_from=CHECKPOINT"
        )


def _identity(cfg: Config) -> dict[str, Any]:
    backbone = cfg.model.get("backbone", {})
    data = list(dicts_in(cfg.train_dataloader))
    return {
        "class list": [part for part in data if "classes" in part],
        "image size or augmentation": [part["pipeline"] for part in data if "pipeline" in part],
        "schedule": [cfg.get("param_scheduler"), *map(cfg.train_cfg.get, _LENGTHS)],
        "batch size": cfg.train_dataloader.get("batch_size"),
        "backbone": {name: value for name, value in backbone.items() if name not in _FREE},
    }
