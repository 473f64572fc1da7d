"""Keeps the processes of a distributed run in step. With one process, each function is trivial."""

import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch
from mmengine import dist
from mmengine.utils.dl_utils import set_multi_processing
from torch import distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cmt_dense.errors import UserError

Result = TypeVar("Result")

_TIMEOUT_SECONDS = 7200  # the others wait while the first checks the data


def join(launcher: str, env_cfg: Mapping[str, Any] | None) -> None:
    if launcher == "none" or distributed.is_initialized():
        return
    if launcher == "pytorch" and "RANK" not in os.environ:
        raise UserError("--launcher pytorch needs a process that torchrun started")
    env_cfg = env_cfg or {}
    options = {"timeout": _TIMEOUT_SECONDS, **env_cfg.get("dist_cfg", {})}
    set_multi_processing(**env_cfg.get("mp_cfg", {}), distributed=True)
    if launcher == "pytorch" and not torch.cuda.is_available():  # mmengine's launchers assume CUDA
        distributed.init_process_group("gloo", timeout=timedelta(seconds=options["timeout"]))
    else:
        dist.init_dist(launcher, **options)


def from_first(work: Callable[[], Result]) -> Result:
    """Runs `work` in the first process, and gives all of them its result or its `UserError`."""
    if dist.get_world_size() == 1:
        return work()
    outcome: list[Any] = [None]
    if dist.is_main_process():
        try:
            outcome = [work()]
        except UserError as error:
            outcome = [UserError(str(error))]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def greatest(*values: int) -> list[int]:
    """Each value's maximum over the processes."""
    together = torch.tensor(values, dtype=torch.int64)
    dist.all_reduce(together, "max")
    return together.tolist()


def average_statistics(model: nn.Module) -> None:
    """Each process keeps its own BatchNorm statistics, but only the first one's are saved."""
    live = (m for m in model.modules() if isinstance(m, _BatchNorm) and m.training)
    buffers = [b for norm in live for b in (norm.running_mean, norm.running_var) if b is not None]
    if buffers:
        dist.all_reduce_params(buffers, op="mean")
