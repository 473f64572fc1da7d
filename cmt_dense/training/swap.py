"""Puts CMT into a config of mmdet or mmseg that has another backbone."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.config import Config
from mmengine.registry import MODELS

from cmt_dense import shipped
from cmt_dense.compat.configs import stock_config
from cmt_dense.console import say
from cmt_dense.errors import UserError, first_line
from cmt_dense.models.normalization import PUBLISHED
from cmt_dense.models.variants import OUTPUT_STRIDES, VARIANTS, strides_of, title_of
from cmt_dense.models.weights import DEFAULT_WEIGHTS, PUBLISHED_FILES
from cmt_dense.options.declaring import StrPath
from cmt_dense.runs.config_tree import datasets_in, dicts_in, listed, settings_in, type_name
from cmt_dense.tasks import task_of
from cmt_dense.tasks.building import in_scope, own_metainfo, quietly
from cmt_dense.tasks.setup import load_setup
from cmt_dense.tasks.wiring import preprocessors_of, retype, set_backbone_widths
from cmt_dense.training.configure import set_arch, set_learning_rate
from cmt_dense.training.schedule import MAX_WARM_UP_SHARE
from cmt_dense.training.weights import NONE, SHIPPED, is_scratch, set_pretrained

_PROBED_SIDE = 128
_DROP_PATH_RATE = 0.1
_FEWEST_FOR_STATISTICS = 8  # images on a device
_USUAL_BATCH = 16
_WARM_UP_STEPS = 1500
_WARMING = ("Linear", "Constant", "QuadraticWarmup")
_GROUPED = "cmt_dense.GroupedOptimWrapperConstructor"


class _Levels(NamedTuple):
    widths: list[int]
    strides: list[int]


def with_cmt(
    config: StrPath | Config, arch: str = "s", pretrained: StrPath | None = None
) -> Config:
    """Returns a copy of a config with CMT as its backbone, and prints what that changed.

    The result is a plain config. Its `dump(path)` writes a file for OpenMMLab's own scripts.

    Args:
        config: A file, a name such as "mmdet::tood/tood_r50_fpn_1x_coco.py", or a `Config`.
        arch: The variant of CMT.
        pretrained: As for `train`. By default, the variant's own weights.
    """
    cfg = deepcopy(config) if isinstance(config, Config) else load_setup(config).stored()
    if arch not in VARIANTS:
        raise UserError(f"arch must be one of {list(VARIANTS)}, not {arch!r}")
    if not has_cmt(cfg):
        say(swap_backbone(cfg, arch, pretrained))
        return cfg
    if pretrained is not None:
        cfg.model.backbone.init_cfg = None
    set_arch(cfg, arch)
    if pretrained is not None:
        set_pretrained(cfg, os.fspath(pretrained))
    say(f"{_name(cfg)} has CMT already. Its variant is now {title_of(arch)}")
    return cfg


def has_cmt(cfg: Config) -> bool:
    return type_name(cfg.model.get("backbone") or {}) == "CMT"


def swap_backbone(
    cfg: Config, arch: str, pretrained: StrPath | None, keeps_data: bool = True
) -> str:
    """Replaces the backbone, and all that depends on it. Returns the list of changes."""
    if not cfg.model.get("backbone"):
        raise UserError(
            f"{_name(cfg)}: its {type_name(cfg.model)} has no model.backbone to replace"
        )
    if shared := (cfg.model.get("roi_head") or {}).get("shared_head"):
        raise UserError(
            f"{_name(cfg)}: its roi_head.shared_head, {type_name(shared)}, is the last stage of "
            "the backbone, so CMT cannot take that backbone's place. Use a config with an FPN"
        )
    source = _default_weights(cfg, arch, keeps_data) if pretrained is None else pretrained
    changes = [
        *_replace_backbone(cfg, arch, os.fspath(source)),
        *_normalise(cfg),
        *_use_adamw(cfg),
    ]
    _name_benchmark(cfg)
    teacher = cfg.model.get("teacher_config")  # LD's path holds only in a checkout of mmdet
    if isinstance(teacher, str) and teacher.startswith("configs/") and not Path(teacher).exists():
        cfg.model.teacher_config = str(stock_config(teacher.replace("configs/", "mmdet::", 1)))
    return "\n  ".join([f"{title_of(arch)} is now the backbone of {_name(cfg)}:", *changes])


def _name(cfg: Config) -> str:
    return Path(cfg.filename or "the config").name


def _default_weights(cfg: Config, arch: str, keeps_data: bool) -> str:
    if arch != shipped.ARCH:
        return DEFAULT_WEIGHTS.get(arch, NONE)
    if keeps_data and re.search(r"val2017|VOC2007", str(cfg.get("val_dataloader"))):
        raise UserError(
            f"--arch {arch}: its weights were trained on images that {_name(cfg)} is scored on. "
            "Pass --pretrained none, or --pretrained shipped to use them all the same"
        )
    return SHIPPED


def _replace_backbone(cfg: Config, arch: str, source: str) -> Iterator[str]:
    model = cfg.model
    stock = model.backbone
    old = _levels_of(cfg)
    stages, output_stride = _stages_for(cfg, old.strides)
    backbone: dict[str, Any] = {"type": "cmt_dense.CMT", "arch": arch}
    if stages != (0, 1, 2, 3):
        backbone["out_indices"] = stages
    if output_stride != OUTPUT_STRIDES[0]:
        backbone["output_stride"] = output_stride
    if arch in PUBLISHED_FILES:
        backbone["drop_path_rate"] = _DROP_PATH_RATE
    backbone |= {key: stock[key] for key in ("in_channels", "with_cp") if key in stock}
    if any(type_name(part) == "MMSyncBN" for part in dicts_in(model)):
        retype(model, ["MMSyncBN"], "SyncBN")
        yield "MMSyncBN, which needs a compiled mmcv, becomes PyTorch's SyncBN"
    if any(type_name(part) == "SyncBN" for part in dicts_in(model)):
        backbone["norm_cfg"] = {"type": "SyncBN"}
    elif _batch_on_a_device(cfg) < _FEWEST_FOR_STATISTICS and not is_scratch(source):
        backbone["norm_eval"] = True
    settings = ", ".join(f"{key}={value!r}" for key, value in list(backbone.items())[1:])
    yield f"model.backbone: {type_name(stock)} becomes CMT({settings})"
    model.backbone = backbone

    set_pretrained(cfg, source)
    start = model.backbone.get("init_cfg")
    yield f"Its weights: {start['checkpoint'] if start else 'random ones'}"
    for holder, key in ((cfg, "load_from"), (model, "init_cfg")):
        if holder.get(key) and (key == "load_from" or "Pretrained" in str(holder[key])):
            holder[key] = None
            yield f"{key}: is dropped, since it names a model with the old backbone"

    before = dict(settings_in(model, "model"))
    set_backbone_widths(model, old.widths, [VARIANTS[arch].widths[stage] for stage in stages])
    for place, value in settings_in(model, "model"):
        if value != before.get(place):
            yield f"{place}: {before.get(place)} becomes {value}"


def _levels_of(cfg: Config) -> _Levels:
    """Finds the widths and strides of a backbone's maps by running it, since configs omit them."""
    settings = deepcopy(cfg.model.backbone)
    settings.pop("pretrained", None)
    settings.pop("init_cfg", None)
    images = torch.zeros(1, settings.get("in_channels", 3), _PROBED_SIDE, _PROBED_SIDE)
    try:
        with quietly(), in_scope(cfg), torch.no_grad(), torch.random.fork_rng(devices=[]):
            backbone = MODELS.build(settings)
            backbone.eval()
            maps = backbone(images)
        maps = [maps] if isinstance(maps, torch.Tensor) else maps
        strides = [2 ** round(math.log2(_PROBED_SIDE / x.shape[2])) for x in maps]
        return _Levels([x.shape[1] for x in maps], strides)
    except Exception as error:  # any library's backbone, which can raise anything
        raise UserError(
            f"{_name(cfg)}: its {type_name(settings)} did not run, so the widths to replace are "
            f"unknown ({first_line(error)})"
        ) from error


def _stages_for(cfg: Config, strides: Sequence[int]) -> tuple[tuple[int, ...], int]:
    """Returns the `out_indices` and the `output_stride` at which CMT has these strides."""
    stock = cfg.model.backbone
    fitting = [
        (stages, output_stride)
        for output_stride in OUTPUT_STRIDES
        for stages in combinations(range(4), len(strides))
        if [strides_of(output_stride)[stage] for stage in stages] == list(strides)
    ]
    if not fitting:
        raise UserError(
            f"{_name(cfg)}: its {type_name(stock)} gives maps at strides {list(strides)}. CMT "
            "gives one each at 4, 8, 16 and 32, of which the last two can be dilated to 8 or 16"
        )
    # Only the stock indices tell a dilated last stage from the plain one before it.
    own = stock.get("out_indices")
    return next((each for each in fitting if list(each[0]) == listed(own)), fitting[0])


def _normalise(cfg: Config) -> Iterator[str]:
    if cfg.model.backbone.get("in_channels", 3) != 3:
        cfg.model.backbone.check_normalization = False
        return
    if not (preprocessors := preprocessors_of(cfg)):
        return
    first = preprocessors[0]
    flag = "to_rgb" if "to_rgb" in first else "bgr_to_rgb"
    wanted = {"mean": PUBLISHED.mean, "std": PUBLISHED.std, flag: True}
    if any(listed(first.get(key)) != listed(value) for key, value in wanted.items()):
        yield f"data_preprocessor: now has {PUBLISHED}, as CMT's weights need"
        for each in preprocessors:
            each.update(deepcopy(wanted))
            each.pop("rgb_to_bgr", None)


def _use_adamw(cfg: Config) -> Iterator[str]:
    wrapper: Any = cfg.get("optim_wrapper") or {}
    if not (old := wrapper.get("optimizer")):
        return
    rules = wrapper.get("paramwise_cfg") or {}
    if wrapper.get("constructor", _GROUPED) not in (_GROUPED, "DefaultOptimWrapperConstructor"):
        yield f"optim_wrapper: drops {wrapper.constructor}, which knows only the old layers"
        rules = {}
    if type_name(old) not in ("AdamW", "Muon"):
        rate, decay = task_of(cfg).adamw
        batch = _total_batch(cfg)
        rate = float(f"{rate * math.sqrt(batch / _USUAL_BATCH):.2g}")
        yield (
            f"optim_wrapper.optimizer: {type_name(old)} at {old.lr:g} becomes AdamW at {rate:g}, "
            f"for a batch of {batch}, with a weight decay of {decay:g}"
        )
        set_learning_rate(cfg, rate)
        wrapper.optimizer = {"type": "AdamW", "lr": rate, "weight_decay": decay}
        rules.pop("bias_lr_mult", None)
        rules["norm_decay_mult"] = 0.0
        yield from _warm_up(cfg)
    keys = rules.get("custom_keys") or {}
    # Only the longest key applies to a tensor, so this one repeats the backbone's.
    keys["position_bias"] = {**keys.get("backbone", {}), "decay_mult": 0.0}
    wrapper.update(constructor=_GROUPED)
    wrapper.paramwise_cfg = {**rules, "custom_keys": keys}
    yield "optim_wrapper.paramwise_cfg: the position bias gets no weight decay"


def _warm_up(cfg: Config) -> Iterator[str]:
    schedulers = listed(cfg.get("param_scheduler"))
    if any(type_name(each).startswith(_WARMING) and not each.get("begin") for each in schedulers):
        return
    length = (cfg.get("train_cfg") or {}).get("max_iters", math.inf)
    if (steps := int(min(_WARM_UP_STEPS, MAX_WARM_UP_SHARE * length))) < 2:
        return
    for each in schedulers:
        if type_name(each) == "PolyLR" and not (each.get("by_epoch", True) or each.get("begin")):
            each["begin"] = steps
    ramp = {"type": "LinearLR", "start_factor": 0.001, "by_epoch": False, "begin": 0, "end": steps}
    cfg.param_scheduler = [ramp, *schedulers]
    yield f"param_scheduler: gains a warm-up of {steps:,} steps"


def _batch_on_a_device(cfg: Config) -> int:
    return (cfg.get("train_dataloader") or {}).get("batch_size", 1)


def _total_batch(cfg: Config) -> int:
    """Returns the batch that the recipe is for. A stock file's name gives it as in "4xb2"."""
    if named := re.search(r"_(\d+)xb(\d+)", _name(cfg)):
        return int(named[1]) * int(named[2])
    return (cfg.get("auto_scale_lr") or {}).get("base_batch_size", _USUAL_BATCH)


def _name_benchmark(cfg: Config) -> None:
    """Marks the config as a benchmark's, so that `train` keeps its batch on any devices."""
    if "benchmark" in cfg or not (datasets := datasets_in(cfg.get("train_dataloader"))):
        return
    classes = own_metainfo(cfg, datasets[0]).get("classes") or [""]
    cfg.benchmark = {"classes": len(classes), "first": classes[0]}
    scaling = {"enable": False, **(cfg.get("auto_scale_lr") or {})}
    cfg.auto_scale_lr = scaling | {"base_batch_size": _total_batch(cfg)}
