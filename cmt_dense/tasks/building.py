"""Builds a config's model without a Runner, and chooses its device."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DATASETS, MODELS, DefaultScope

from cmt_dense.compat.devices import obstacle_to_cuda
from cmt_dense.console import warn
from cmt_dense.errors import UserError, first_line
from cmt_dense.runs.config_tree import drop_teacher
from cmt_dense.tasks import task_of
from cmt_dense.tasks.wiring import takes_weights


@contextmanager
def in_scope(cfg: Config) -> Iterator[None]:
    """Resolves type names that have no scope in the config's own library, inside the block."""
    scope = cfg.get("default_scope") or task_of(cfg).scope
    with DefaultScope.overwrite_default_scope(scope):
        yield


def own_metainfo(cfg: Config, dataset: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the metainfo that a data set's class has of its own, such as COCO's classes."""
    scope = dataset.get("_scope_") or cfg.get("default_scope") or task_of(cfg).scope
    with DATASETS.switch_scope_and_registry(scope) as registry:
        return getattr(registry.get(dataset.get("type", "")), "METAINFO", None) or {}


@contextmanager
def quietly(level: int = logging.INFO) -> Iterator[None]:
    """Silences warnings, and logs up to `level`. OpenMMLab's would bury a command's output."""
    previous = logging.root.manager.disable
    logging.disable(level)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


def build_model(cfg: Config) -> Any:
    """Builds a config's model for one device, with random weights. Nothing is loaded or fetched."""
    cfg = deepcopy(cfg)
    forget_pretrained(cfg)
    drop_teacher(cfg.model)
    if cfg.get("data_preprocessor") is not None:  # as the Runner does
        cfg.model.setdefault("data_preprocessor", cfg.data_preprocessor)
    task_of(cfg).patch_library()
    with in_scope(cfg):
        return revert_sync_batchnorm(MODELS.build(cfg.model))


def forget_pretrained(cfg: Config) -> None:
    backbone = cfg.model.get("backbone", {})
    for part, name in ((cfg.model, "pretrained"), (backbone, "pretrained"), (backbone, "init_cfg")):
        if name in part:
            part[name] = None
    for part in filter(takes_weights, cfg.model.values()):
        part.pop("init_cfg", None)


def device_for_run(name: str | None, cfg: Config, launcher: str) -> torch.device:
    """Returns the device for `train` and `test`: by default, any accelerator mmengine finds."""
    name = name or _usual_device(get_device())
    if launcher != "none" and name.startswith("mps"):  # mps has no distributed operations
        name = "cpu"
    if launcher != "none" and ":" in name:
        raise UserError(
            f"--device {name}: the launcher gives each process its device. "
            "Choose among them with CUDA_VISIBLE_DEVICES"
        )
    return usable_device(name, cfg, is_tried=launcher == "none")


def _usual_device(found: str) -> str:
    if found in ("cpu", "cuda") and (obstacle := obstacle_to_cuda()):
        warn(f"running on the CPU, since {obstacle}")
        return "cpu"
    return found


def usable_device(
    name: str | None, cfg: Config | None = None, is_tried: bool = True
) -> torch.device:
    """Returns a working device: by default CUDA if there is one, or else the CPU.

    A model that cannot run on `mps` gets the CPU instead.
    """
    name = name or _usual_device("cuda" if get_device() == "cuda" else "cpu")
    if name.startswith("mps") and cfg and (obstacle := task_of(cfg).obstacle_on_mps(cfg)):
        warn(f"running on the CPU, since {obstacle}")
        return torch.device("cpu")
    if name.startswith("cuda") and (obstacle := obstacle_to_cuda()):
        raise UserError(f"--device {name}: {obstacle}")
    try:
        device = torch.device(name)
        # Under a launcher, a trial allocation would open the first GPU besides the process's own.
        if is_tried or not torch.get_device_module(device).is_available():
            torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = first_line(error).partition(". ")[0]
        raise UserError(f"--device {name}: cannot be used here ({reason})") from error
    return device
