"""Applies --device."""

import torch
from mmengine.config import Config
from mmengine.device import get_device

from cmt_dense.console import warn
from cmt_dense.errors import UserError
from cmt_dense.failures import first_line
from cmt_dense.tasks import task_of


def device_for_run(name: str | None, cfg: Config, launcher: str) -> torch.device:
    """For `train` and `test`. By default, the accelerator that mmengine finds, if there is one."""
    name = name or get_device()
    if launcher != "none" and name.startswith("mps"):  # which has no collectives
        name = "cpu"
    if launcher != "none" and ":" in name:
        raise UserError(
            f"--device {name}: the launcher gives each process its device. "
            "Choose among them with CUDA_VISIBLE_DEVICES"
        )
    return usable_device(name, cfg, is_tried=launcher == "none")


def usable_device(
    name: str | None, cfg: Config | None = None, is_tried: bool = True
) -> torch.device:
    """By default, CUDA if there is one. A model that cannot run on `mps` gets the CPU."""
    name = name or ("cuda" if get_device() == "cuda" else "cpu")
    if name.startswith("mps") and cfg and (obstacle := task_of(cfg).obstacle_on_mps(cfg)):
        warn(f"running on the CPU, since {obstacle}")
        return torch.device("cpu")
    try:
        device = torch.device(name)
        # In a launched process, that would open the first GPU besides the process's own.
        if is_tried or not torch.get_device_module(device).is_available():
            torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = first_line(error).partition(". ")[0]
        raise UserError(f"--device {name}: cannot be used here ({reason})") from error
    return device
