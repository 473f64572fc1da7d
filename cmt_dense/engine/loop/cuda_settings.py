"""Settings that keep a CUDA device busy. They are not stored, and change only the rounding."""

import os
import shutil
from pathlib import Path

from mmengine.config import Config

from cmt_dense.runs.config_tree import LOADERS, type_name

_MOST_WORKERS = {"train_dataloader": 8, "val_dataloader": 4, "test_dataloader": 4}
_SHARED_MEMORY = Path("/dev/shm")
_LEAST_SHARED_BYTES = 2**30  # workers pass batches through it, and Docker gives it 64 MB


def set_for_cuda(cfg: Config) -> None:
    _feed(cfg)
    optimizer = (cfg.get("optim_wrapper") or {}).get("optimizer") or {}
    # The loss scaler waits for the GPU at each step, unless the optimizer is fused.
    if type_name(optimizer) in ("Adam", "AdamW") and "foreach" not in optimizer:
        optimizer.setdefault("fused", True)


def _feed(cfg: Config) -> None:
    """A shipped config's `default_workers` repeats its number, so that a user's own shows."""
    stated = (cfg.get("train_dataloader") or {}).get("num_workers", 0)
    is_default = cfg.get("default_workers") == stated
    for name in filter(cfg.get, LOADERS):
        loader = cfg[name]
        loader.setdefault("pin_memory", True)
        workers = min(_spare_cores(), _MOST_WORKERS[name])
        if is_default and workers > loader.get("num_workers", 0) and _has_shared_memory():
            loader.update(num_workers=workers, persistent_workers=True)


def _spare_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1


def _has_shared_memory() -> bool:
    """Elsewhere than on Linux, each worker also takes many seconds to start."""
    return _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free >= _LEAST_SHARED_BYTES
