"""Applies the options of `train` to a config."""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device

from cmt_dense import shipped
from cmt_dense.data.checks.scans import measure_pixels
from cmt_dense.data.dataset import Dataset
from cmt_dense.data.splitting import HoldoutOptions
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.media.pixels import PLAIN
from cmt_dense.models.timm_models import LOCAL_DIR, TimmBackbone, settings_of
from cmt_dense.models.variants import STRIDES, resolve_arch
from cmt_dense.models.weights import PUBLISHED_FILES
from cmt_dense.options.commands import TrainOptions
from cmt_dense.runner.runner import has_stock_loop
from cmt_dense.runs.config_tree import datasets_in, dicts_in, type_name
from cmt_dense.runs.record import Note, RunRecord, Setup
from cmt_dense.tasks import task_of
from cmt_dense.tasks.building import forget_pretrained
from cmt_dense.tasks.data import (
    data_of,
    data_side,
    dataset_for,
    forget_classes,
    set_workers,
    use_dataset,
)
from cmt_dense.tasks.image_size import set_crop_size
from cmt_dense.tasks.setup import apply_max_objects
from cmt_dense.tasks.wiring import preprocessors_of, retype, set_backbone_widths, use_pixels
from cmt_dense.training.weights import (
    is_from_imagenet,
    is_scratch,
    set_pretrained,
)

_IMAGENET_LR_MULT = 0.15  # between the best factors of two timm models; see docs/results.md

_CACHE = ".cmt-dense-windows"  # in the work directory
_LEAST_SIDE = 32
_WIDEST = 2  # beyond this ratio, an image size bounds only the short side, as in 2048×512


def training_data(setup: Setup, options: TrainOptions, start: RunRecord) -> Dataset[Any] | None:
    """Returns the data of --data, split as it was for the weights that the run starts from."""
    if options.finetune is not None and options.data is not None:
        forget_classes(setup)
    recorded = start.holdouts or setup.record.holdouts
    holdout = HoldoutOptions(options.split_seed, options.val_share, options.group, recorded)
    return dataset_for(setup, options, {"train": "train", "val": "val", "test": "val"}, holdout)


def apply_options(
    setup: Setup, options: TrainOptions, dataset: Dataset[Any] | None, start: RunRecord
) -> None:
    """Applies all but the schedule's options. `start` is the starting checkpoint's record."""
    cfg = setup.cfg
    record = setup.record
    task = task_of(cfg)
    if dataset is not None:
        use_dataset(setup, dataset, {}, not options.skip_image_check)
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
        if options.arch != shipped.ARCH:
            _keep_all_keys(cfg, options)
        set_arch(cfg, options.arch)
    if options.pretrained is not None:
        set_pretrained(cfg, os.fspath(options.pretrained))
    if options.backbone or options.arch or options.pretrained:
        _fit_backbone_rate(cfg, options)
    if options.batch_size is not None:
        cfg.train_dataloader.batch_size = options.batch_size
    if options.workers is not None:
        set_workers(cfg, options.workers)
    if options.lr is not None:
        set_learning_rate(cfg, options.lr)
    if options.accumulate is not None:
        _set_accumulate(setup, options.accumulate)
    if options.max_time is not None:
        record.max_time = float(options.max_time)
    apply_max_objects(setup, options)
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
    if any("iou_threshold" in key for key in options.cfg_options or ()):
        cfg.fit_nms = False
    if any("anchor_generator" in key for key in options.cfg_options or ()):
        cfg.fit_anchors = False
    else:
        task.restore(setup, start)
    if (record.max_time or record.accumulate) and not has_stock_loop(cfg):
        raise UserError("--max-time and --accumulate need one of mmengine's two training loops")


def _keep_all_keys(cfg: Config, options: TrainOptions) -> None:
    """Drops the `max_keys` of a config for CMT-Micro. A larger variant may rely on more keys."""
    backbone = cfg.model.get("backbone") or {}
    is_given = any("max_keys" in key for key in options.cfg_options or ())
    if backbone.get("arch") == shipped.ARCH and not is_given:
        backbone.pop("max_keys", None)


def _fit_backbone_rate(cfg: Config, options: TrainOptions) -> None:
    """Sets `backbone_lr_mult` by the weights that the backbone now starts from.

    A config's own factor suits the shipped weights, whose short training leaves little to lose.
    """
    rules = cfg.optim_wrapper.get("paramwise_cfg") or {}
    is_given = any("backbone_lr_mult" in key for key in options.cfg_options or ())
    if "backbone_lr_mult" not in rules or is_given:
        return
    backbone = cfg.model.backbone
    source = (backbone.get("init_cfg") or {}).get("checkpoint")
    if is_scratch(options.pretrained):
        del rules["backbone_lr_mult"]
    elif backbone.get("pretrained") or (source and is_from_imagenet(source)):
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


def set_learning_rate(cfg: Config, rate: float) -> None:
    optimizer = cfg.optim_wrapper.get("optimizer") or {}
    if not optimizer.get("lr"):
        raise UserError("--lr needs optim_wrapper.optimizer.lr in the config")
    for scheduler in dicts_in(cfg.get("param_scheduler")):
        if scheduler.get("eta_min") and type_name(scheduler).endswith("LR"):
            scheduler["eta_min"] *= rate / optimizer["lr"]  # so that the curve keeps its shape
    optimizer["lr"] = rate


def set_arch(cfg: Config, arch: str) -> None:
    """Sets the variant of CMT, resizes the parts that read it, and swaps any published weights."""
    backbone = _cmt_of(cfg, f"--arch {arch}")
    old = _widths(backbone)
    start = (backbone.get("init_cfg") or {}).get("checkpoint")
    backbone["arch"] = arch
    set_backbone_widths(cfg.model, old, _widths(backbone))
    if start in PUBLISHED_FILES.values() or (start == shipped.WEIGHTS and arch != shipped.ARCH):
        if arch not in PUBLISHED_FILES:
            # Never switch to the shipped weights unasked: they saw some of COCO's val images.
            choices = "shipped or none" if arch == shipped.ARCH else "none"
            raise UserError(
                f"--arch {arch}: has no published weights. Pass --pretrained {choices} too"
            )
        forget_pretrained(cfg)
        backbone["init_cfg"] = {"type": "Pretrained", "checkpoint": PUBLISHED_FILES[arch]}


def set_timm_backbone(cfg: Config, name: str) -> None:
    """Replaces CMT with a timm model at the same strides, and normalises images as it needs."""
    if type_name(cfg.model.get("backbone", {})) == "TimmBackbone":  # as in a stored run
        return
    cmt = _cmt_of(cfg, f"--backbone {name}")
    backbone = timm_backbone(cmt, name)
    widths = TimmBackbone(backbone["model_name"], backbone["strides"]).out_channels
    set_backbone_widths(cfg.model, _widths(cmt), widths)
    forget_pretrained(cfg)
    cfg.model.backbone = backbone
    settings = settings_of("--backbone", name)
    for part in preprocessors_of(cfg):
        part.update({key: [round(255 * x, 3) for x in settings[key]] for key in ("mean", "std")})
        part["to_rgb" if "to_rgb" in part else "bgr_to_rgb"] = True


def timm_backbone(cmt: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Returns the settings of the timm model that takes the place of this CMT."""
    settings = settings_of("--backbone", name)
    if cmt.get("output_stride", STRIDES[-1]) != STRIDES[-1]:
        raise UserError(f"--backbone {name}: cannot replace a CMT that has an output_stride")
    is_local = name.startswith(LOCAL_DIR)
    return {
        "type": "cmt_dense.TimmBackbone",
        "model_name": settings["architecture"] if is_local else name.removeprefix("timm/"),
        "strides": [STRIDES[index] for index in cmt.get("out_indices", range(4))],
        "pretrained": name if is_local else True,
        "norm_eval": cmt.get("norm_eval", False),
    }


def _cmt_of(cfg: Config, asked: str) -> dict:
    if type_name(backbone := cfg.model.get("backbone", {})) != "CMT":
        raise UserError(f"{asked}: the backbone of {cfg.filename} is not CMT")
    return backbone


def _widths(cmt: dict) -> list[int]:
    widths = resolve_arch(cmt.get("arch", "s")).widths
    return [widths[index] for index in cmt.get("out_indices", range(4))]


def set_amp(cfg: Config, precision: str) -> None:
    """Turns on mixed precision.

    `precision` is "fp16", "bf16", or "auto": fp16 on CUDA, as in mmdet, and bf16 on a CPU.
    """
    has_cuda = get_device() == "cuda"
    if precision == "fp16" and not has_cuda:
        raise UserError("--amp fp16 needs a CUDA device. On a CPU, use --amp bf16")
    wrapper = cfg.optim_wrapper
    if precision == "bf16" or not has_cuda:
        wrapper.type = "cmt_dense.BFloat16OptimWrapper"
        for name in ("loss_scale", "dtype"):
            wrapper.pop(name, None)
    else:
        wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic", dtype="float16")
    retype(cfg.model, ["SingleRoIExtractor"], "cmt_dense.Float32RoIExtractor")


def require_usable_precision(cfg: Config) -> None:
    if type_name(cfg.optim_wrapper) == "AmpOptimWrapper" and get_device() in ("cpu", "mps"):
        raise UserError(
            f"{Path(cfg.filename).name}: its AmpOptimWrapper needs CUDA. Here, pass --amp bf16"
        )


def tile_size(cfg: Config, options: TrainOptions, stored: Size | None) -> Size | None:
    """Returns the size of the windows that --tile asks for, or else the `stored` one."""
    tile: Any = options.tile
    task = task_of(cfg)
    if tile or stored:
        task.require_any_size("--tile")
    if isinstance(tile, list):
        if len(tile) > 2 or min(tile) < _LEAST_SIDE:
            raise UserError(
                f"--tile takes a side, or a width and a height, of {_LEAST_SIDE} or more"
            )
        return tile[0], tile[-1]
    if not tile or (stored and not options.size):
        return stored
    size = options.size or task.image_size(cfg)
    if size is None:
        raise UserError("--tile needs a test pipeline with Resize(scale=(width, height))")
    return (size[0], size[1]) if max(size) <= _WIDEST * min(size) else (min(size), min(size))


def set_tile(setup: Setup, options: TrainOptions) -> None:
    cfg = setup.cfg
    task = task_of(cfg)
    setup.record.tile = tile = tile_size(cfg, options, setup.record.tile)
    if tile is None:
        return
    if data_side(task).split_of(cfg, "train") is None:
        raise UserError("--tile needs --data")
    if isinstance(options.tile, list) and options.size is None:
        task.set_image_size(cfg, tile)
    for dataset in datasets_in(cfg.train_dataloader):
        dataset["windows"] = {"size": tile, "cache": str(_cache(setup))}


@contextmanager
def holding_windows(setup: Setup) -> Iterator[None]:
    """Clears the cache of decoded images before and after the block.

    The cache lasts for only one start of a run, since the image files may change in between.
    """
    shutil.rmtree(_cache(setup), ignore_errors=True)
    try:
        yield
    finally:
        shutil.rmtree(_cache(setup), ignore_errors=True)


def _cache(setup: Setup) -> Path:
    return Path(setup.cfg.work_dir).resolve() / _CACHE


def fit_pixels(setup: Setup, options: TrainOptions, start: RunRecord, is_resumed: bool) -> None:
    """Chooses which bands to read and how to scale them, and fits the config to that.

    `start` is the record of the checkpoint that the run starts from.
    """
    cfg = setup.cfg
    record = setup.record
    split = data_of(cfg).split_of(cfg, "train")
    earlier = start.over(record).pixels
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
        without = f". {', '.join(dropped)} is left out, since it needs RGB" if dropped else ""
        setup.notes.append(Note(record.pixels.describe() + without, logging.INFO))
