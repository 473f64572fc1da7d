"""Applies the flags of `cmt-dense train` to a config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmt_dense.data.choice import HoldoutOptions
from cmt_dense.data.holdout import Holdout
from cmt_dense.engine import anchors
from cmt_dense.engine.accumulation import set_accumulate
from cmt_dense.engine.config_tree import load_config
from cmt_dense.engine.data_options import forget_classes, set_data
from cmt_dense.engine.finetuning import set_finetune
from cmt_dense.engine.image_size import set_image_size
from cmt_dense.engine.max_objects import set_max_objects
from cmt_dense.engine.record import Record
from cmt_dense.engine.runner import has_stock_loop
from cmt_dense.engine.training_options import (
    enable_lr_scaling,
    require_usable_precision,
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
    device: str | None = None
    launcher: str = "none"
    cfg_options: Mapping[str, Any] = field(default_factory=dict)


def configure(config: str | Path, options: TrainOptions) -> Config:
    """The config with all options applied but `epochs` and `resume`."""
    cfg = load_for_training(config, options)
    apply_options(cfg, options, Record())
    return cfg


def load_for_training(config: str | Path, options: TrainOptions) -> Config:
    """With only the options that say where the run starts and writes."""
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


def apply_options(cfg: Config, options: TrainOptions, record: Record) -> None:
    """`record` is that of the checkpoint that the run starts from."""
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
    require_usable_precision(cfg)
    if options.auto_scale_lr:
        enable_lr_scaling(cfg)
    if any("anchor_generator" in key for key in options.cfg_options):
        cfg.fit_anchors = False
    else:
        anchors.use_anchors(cfg, record.setting("fitted_anchors"))
    if (cfg.get("max_time") or cfg.get("accumulate")) and not has_stock_loop(cfg):
        raise UserError("--max-time and --accumulate need one of mmengine's two training loops")
