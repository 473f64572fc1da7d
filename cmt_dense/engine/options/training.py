"""Applies the options of `train` to a config."""

import os
from pathlib import Path

from mmengine.config import Config

from cmt_dense.data.splits.drawing import HoldoutOptions
from cmt_dense.engine.loop.runner import has_stock_loop
from cmt_dense.engine.options.backbone import set_arch, set_timm_backbone
from cmt_dense.engine.options.data import forget_classes, set_data, set_workers
from cmt_dense.engine.options.precision import require_usable_precision, set_amp
from cmt_dense.engine.options.recipes import choose_recipe
from cmt_dense.engine.options.setup import load_setup
from cmt_dense.engine.options.tiles import set_tile
from cmt_dense.engine.options.weights import PUBLISHED, is_scratch, set_finetune, set_pretrained
from cmt_dense.errors import UserError
from cmt_dense.flags.commands import TrainOptions
from cmt_dense.flags.wording import has_command_line
from cmt_dense.runs import work_dir
from cmt_dense.runs.config_tree import dicts_in, type_name
from cmt_dense.runs.model_file import is_model_file
from cmt_dense.runs.record import RunRecord, Setup
from cmt_dense.tasks import task_named, task_of
from cmt_dense.tasks.building import forget_pretrained
from cmt_dense.tasks.image_size import set_crop_size

_IMAGENET_LR_MULT = 0.05


def load_for_training(options: TrainOptions) -> Setup:
    """With only the options that say where the run starts and writes."""
    source = options.config
    setup = load_setup(source, options.cfg_options) if source else choose_recipe(options)
    cfg = setup.cfg
    if not cfg.get("train_cfg"):
        advice = ". To go on from it, pass it as --finetune" if is_model_file(source or "") else ""
        raise UserError(f"{source}: has no train_cfg, so it cannot train{advice}")
    if work_dir.has_stored_features(cfg):
        raise UserError(
            f"{source}: is a pretraining of release 0.1. Repeat its `pretrain` command, with "
            "--resume, or start from its backbone with --pretrained"
        )
    if task_named(options.task) not in (None, task_of(cfg)):
        raise UserError(
            f"--task {options.task}: {source or options.finetune} is for {task_of(cfg).name}"
        )
    default = Path("work_dirs", Path(cfg.filename).stem)
    # A notebook's cell is run again and again, where a repeated command is most likely a mistake.
    if not (has_command_line() or options.resume) and options.launcher == "none":
        default = work_dir.unused(default)
    cfg.update(
        launcher=options.launcher, work_dir=str(options.work_dir or cfg.get("work_dir") or default)
    )
    if options.finetune is not None:
        if options.pretrained is not None:
            raise UserError("--finetune gives the backbone its weights, so leave out --pretrained")
        set_finetune(cfg, os.fspath(options.finetune))
        setup.record.fills_time = None  # its length was planned for other data
    return setup


def apply_options(setup: Setup, options: TrainOptions, start: RunRecord) -> None:
    """All but the schedule's. `start` is of the checkpoint that the run starts from."""
    cfg, record, task = setup.cfg, setup.record, task_of(setup.cfg)
    if options.finetune is not None and options.data is not None:
        forget_classes(setup)
    holdout = HoldoutOptions(
        options.split_seed, options.val_share, options.group, start.holdouts or record.holdouts
    )
    set_data(setup, options, {"train": "train", "val": "val", "test": "val"}, holdout)
    if options.backbone is not None:
        if options.arch or options.finetune or not is_scratch(options.pretrained or "none"):
            raise UserError(
                "--backbone brings its own weights, so leave out --arch, --finetune and "
                "--pretrained, unless that is none"
            )
        set_timm_backbone(cfg, options.backbone)
    if options.arch is not None:
        if options.pretrained is not None:
            forget_pretrained(cfg)
        set_arch(cfg, options.arch)
    if options.pretrained is not None:
        set_pretrained(cfg, os.fspath(options.pretrained))
    if options.backbone or options.pretrained == PUBLISHED:
        _slow_imagenet_backbone(cfg, options)
    if options.batch_size is not None:
        cfg.train_dataloader.batch_size = options.batch_size
    if options.workers is not None:
        set_workers(cfg, options.workers)
    if options.lr is not None:
        _set_learning_rate(cfg, options.lr)
    if options.accumulate is not None:
        _set_accumulate(setup, options.accumulate)
    if options.max_time is not None:
        record.max_time = float(options.max_time)
    if options.max_objects is not None:
        task.set_max_objects(cfg, options.max_objects)
    if options.size is not None:
        task.set_image_size(cfg, options.size)
    set_tile(setup, options)
    if options.crop_size is not None:
        set_crop_size(cfg, options.crop_size)
    if options.seed is not None:
        cfg.randomness = {**cfg.get("randomness", {}), "seed": options.seed}
    if options.amp:
        set_amp(cfg, str(options.amp))
    require_usable_precision(cfg)
    if options.auto_scale_lr:
        _enable_lr_scaling(cfg)
    if any("anchor_generator" in key for key in options.cfg_options or ()):
        cfg.fit_anchors = False
    else:
        task.restore(setup, start)
    if (record.max_time or record.accumulate) and not has_stock_loop(cfg):
        raise UserError("--max-time and --accumulate need one of mmengine's two training loops")


def _slow_imagenet_backbone(cfg: Config, options: TrainOptions) -> None:
    """A config's own factor suits the shipped weights, whose short training leaves less to lose."""
    rules = cfg.optim_wrapper.get("paramwise_cfg") or {}
    is_given = any("backbone_lr_mult" in key for key in options.cfg_options or ())
    if "backbone_lr_mult" in rules and not is_given:
        rules["backbone_lr_mult"] = _IMAGENET_LR_MULT


def _set_accumulate(setup: Setup, parts: int) -> None:
    cfg = setup.cfg
    size = cfg.train_dataloader.get("batch_size", 1)
    if parts > size:
        raise UserError(
            f"--accumulate {parts}: splits each batch, which has only {size} image(s). For a "
            f"larger batch at the same memory, pass --batch-size {size * parts} too"
        )
    if parts > 1 and cfg.optim_wrapper.get("accumulative_counts", 1) > 1:
        raise UserError("--accumulate: the config's accumulative_counts already joins batches")
    setup.record.accumulate = parts


def _enable_lr_scaling(cfg: Config) -> None:
    if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
        raise UserError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config")
    cfg.auto_scale_lr.enable = True


def set_patience(setup: Setup, options: TrainOptions) -> None:
    cfg = setup.cfg
    if cfg.get("val_cfg") is None or not has_stock_loop(cfg):
        raise UserError("--patience needs a config that evaluates, in one of mmengine's two loops")
    setup.record.patience = options.patience
    if "max_epochs" in cfg.train_cfg and "train_cfg.val_interval" not in (
        options.cfg_options or ()
    ):
        cfg.train_cfg.val_interval = 1


def _set_learning_rate(cfg: Config, rate: float) -> None:
    optimizer = cfg.optim_wrapper.get("optimizer") or {}
    if not optimizer.get("lr"):
        raise UserError("--lr needs optim_wrapper.optimizer.lr in the config")
    for scheduler in dicts_in(cfg.get("param_scheduler")):
        if scheduler.get("eta_min") and type_name(scheduler).endswith("LR"):
            scheduler["eta_min"] *= rate / optimizer["lr"]  # so that the curve keeps its shape
    optimizer["lr"] = rate
