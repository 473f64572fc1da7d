"""Applies --amp."""

from pathlib import Path

from mmengine.config import Config
from mmengine.device import get_device

from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import type_name
from cmt_dense.tasks.wiring import retype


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
    retype(cfg.model, ["SingleRoIExtractor"], "cmt_dense.Float32RoIExtractor")


def require_usable_precision(cfg: Config) -> None:
    if type_name(cfg.optim_wrapper) == "AmpOptimWrapper" and get_device() in ("cpu", "mps"):
        raise UserError(
            f"{Path(cfg.filename).name}: its AmpOptimWrapper needs CUDA. Here, pass --amp bf16"
        )
