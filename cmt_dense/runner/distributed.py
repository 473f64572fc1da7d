"""Keeps the processes of a distributed run in step. With one process, each function is trivial."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from threading import Event, Thread
from typing import Any, TypeVar

from mmengine import dist
from mmengine.device import get_device
from mmengine.utils.dl_utils import set_multi_processing
from torch import distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cmt_dense.errors import Interrupted, UserError

Result = TypeVar("Result")

_TIMEOUT_SECONDS = 7200  # the other processes wait while the first checks the data
_GRACE_SECONDS = 10  # for a process to meet the same error, and to end by itself
_FAILURE = "failure"
_commands = count()
_rounds = count()


def join_processes(launcher: str, env_cfg: Mapping[str, Any] | None) -> None:
    if launcher == "none" or distributed.is_initialized():
        return
    if launcher == "pytorch" and "RANK" not in os.environ:
        raise UserError("--launcher pytorch needs a process that torchrun started")
    if launcher == "slurm" and "SLURM_PROCID" not in os.environ:
        raise UserError("--launcher slurm needs a process that srun started")
    env_cfg = env_cfg or {}
    options = {"timeout": _TIMEOUT_SECONDS, **env_cfg.get("dist_cfg", {})}
    set_multi_processing(**env_cfg.get("mp_cfg", {}), distributed=True)
    if get_device() != "cpu":
        dist.init_dist(launcher, **options)
    elif launcher == "pytorch":  # mmengine's launchers assume CUDA
        distributed.init_process_group("gloo", timeout=timedelta(seconds=options["timeout"]))
    else:
        raise UserError(f"--launcher {launcher} needs CUDA. On CPUs, use tools/dist_train.sh")


@contextmanager
def stopping_together() -> Iterator[None]:
    """Ends this process if another fails. srun does not, and NCCL would wait for its timeout."""
    if dist.get_world_size() == 1:
        yield
        return
    # A connection of its own, since the main thread may be waiting on the usual one.
    store = _store(f"command {next(_commands)}").clone()
    has_ended = Event()
    watcher = Thread(target=_watch, args=(store, has_ended), daemon=True)
    watcher.start()
    try:
        yield
    except Interrupted:  # all the processes have agreed to stop
        raise
    except Exception as error:
        has_ended.set()
        watcher.join()
        if not isinstance(error, UserError) and (first := _failure(store)):
            raise UserError(first) from error  # this one only lost its peer
        with suppress(RuntimeError):
            store.compare_set(_FAILURE, "", f"process {dist.get_rank()} stopped: {error}")
        raise
    finally:
        has_ended.set()
        watcher.join()


def from_rank_zero(work: Callable[[], Result]) -> Result:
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


def max_over_ranks(*values: int) -> list[int]:
    """Returns each value's maximum over the processes.

    It goes through the key-value store, because NCCL would wait for the GPU.
    """
    rank, size = dist.get_dist_info()
    if size == 1:
        return list(map(int, values))
    store = _store("greatest")
    number = next(_rounds)
    store.set(f"{number}/{rank}", json.dumps(list(map(int, values))))
    rows = store.multi_get([f"{number}/{each}" for each in range(size)])
    with suppress(RuntimeError):  # after the last round, the store's process may have ended
        store.delete_key(f"{number - 1}/{rank}")  # every process has read the last round by now
    return [max(column) for column in zip(*map(json.loads, rows), strict=True)]


def average_statistics(model: nn.Module) -> None:
    """Averages BatchNorm statistics over the processes, since only the first one's are saved."""
    live = (m for m in model.modules() if isinstance(m, _BatchNorm) and m.training)
    buffers = [b for norm in live for b in (norm.running_mean, norm.running_var) if b is not None]
    if buffers:
        dist.all_reduce_params(buffers, op="mean")


def _store(name: str) -> Any:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)  # torchrun's store outlives a restart
    shared = distributed.distributed_c10d._get_default_store()
    return distributed.PrefixStore(f"cmt-dense/{attempt}/{name}", shared)


def _watch(store: Any, has_ended: Event) -> None:
    while not has_ended.wait(1):
        if (reason := _failure(store)) and not has_ended.wait(_GRACE_SECONDS):
            print(f"cmt-dense: error: {reason}", file=sys.stderr, flush=True)
            os._exit(2)  # nothing gentler reaches a thread that waits in a collective


def _failure(store: Any) -> str | None:
    try:
        return store.get(_FAILURE).decode() if store.check([_FAILURE]) else None
    except RuntimeError:
        return "the first process has stopped, and its own output says why"
