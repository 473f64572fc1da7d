"""Changes to a config's starting weights and numeric precision."""

from pathlib import Path

from mmengine.config import Config
from mmengine.device import get_device

from cmt_dense.compat.checkpoint import is_url
from cmt_dense.engine.config_tree import dicts_in, type_name
from cmt_dense.errors import UserError


def set_pretrained(cfg: Config, source: str) -> None:
    backbone = cfg.model.backbone
    forget_pretrained(cfg)
    if source.lower() == "none":
        # Random weights have no statistics worth keeping, and no stage worth freezing.
        for name, value in (("norm_eval", False), ("frozen_stages", -1)):
            if name in backbone:
                backbone[name] = value
        return
    if not is_url(source) and "://" not in source:
        path = Path(source).expanduser()
        if not path.is_file():
            raise UserError(f"--pretrained {source}: no such file. It takes a file, a URL or none")
        source = str(path.resolve())
    backbone.init_cfg = {"type": "Pretrained", "checkpoint": source}


def forget_pretrained(cfg: Config) -> None:
    backbone = cfg.model.get("backbone", {})
    for part, name in ((cfg.model, "pretrained"), (backbone, "pretrained"), (backbone, "init_cfg")):
        if name in part:
            part[name] = None


def set_amp(cfg: Config, precision: str) -> None:
    """`precision` is "fp16", "bf16", or "auto": fp16 on CUDA, as in mmdet, and bf16 on a CPU."""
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
    for part in dicts_in(cfg.model):
        if type_name(part) == "SingleRoIExtractor":
            part["type"] = "cmt_dense.Float32RoIExtractor"


def require_usable_precision(cfg: Config) -> None:
    if type_name(cfg.optim_wrapper) == "AmpOptimWrapper" and get_device() in ("cpu", "mps"):
        raise UserError(
            f"{Path(cfg.filename).name}: its AmpOptimWrapper needs CUDA. Here, pass --amp bf16"
        )


def enable_lr_scaling(cfg: Config) -> None:
    if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
        raise UserError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config")
    cfg.auto_scale_lr.enable = True
