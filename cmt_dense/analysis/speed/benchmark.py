"""Times models against each other, and measures the memory that running each one adds.

Each model lives in a process of its own, so that none inherits another's heap. They take turns,
so that a change in the machine's load falls on all of them.
"""

import multiprocessing
import os
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from terminaltables import AsciiTable
from tqdm import tqdm

from cmt_dense.analysis.speed import contenders
from cmt_dense.analysis.speed.contenders import Step
from cmt_dense.analysis.speed.memory import PeakMemory
from cmt_dense.analysis.speed.settings import RIVALS, Settings, peer_of
from cmt_dense.compat.environment import require_onnx
from cmt_dense.errors import UserError
from cmt_dense.kernels import library

_PASSES = {"inference": 1, "train": 3}  # a backward pass has twice the products of a forward one


@dataclass(frozen=True)
class Result:
    model: str
    seconds: list[float]
    extra_megabytes: float | None  # the peak, above the built model and its input
    peak_megabytes: float | None = None  # of the whole process
    macs: int = 0  # what the architecture needs, with no recomputing or padding
    limit: float = 0  # the machine's best MACs a second, in a large matrix product

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def share_of_limit(self) -> float:
        return self.macs / self.median / self.limit if self.limit else 0


def compare(settings: Settings, rivals: Sequence[str]) -> list[Result]:
    """Returns CMT's result, and then that of each rival that applies to the mode."""
    rivals = [name for name in dict.fromkeys(rivals) if settings.mode in RIVALS[name]]
    names = [f"cmt-{settings.arch}", *rivals]
    files = {name: _exported(name, settings) for name in names if contenders.is_exported(name)}
    spawn = multiprocessing.get_context("spawn")
    seconds: dict[str, list[float]] = {name: [] for name in names}
    limit = 0.0
    with ExitStack() as stack:
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}

        def ask(name: str, task: Any, *arguments: Any) -> Any:
            try:
                return workers[name].submit(task, *arguments).result()
            except (BrokenProcessPool, torch.OutOfMemoryError) as error:
                raise UserError(
                    f"{name} stopped, most likely out of memory. Lower --image-size or "
                    "--batch-size, or name fewer models with --against"
                ) from error

        for name in names:
            ask(name, _Subject.create, name, settings, files.pop(name, None))
        for name in tqdm(names * (1 + settings.repeats), "Timing", leave=False, disable=None):
            seconds[name].append(ask(name, _Subject.time_one_step))
            limit = max(limit, _product_rate(settings))
        memory: dict[str, tuple[Any, Any]] = {name: ask(name, _Subject.megabytes) for name in names}
    count = cache(partial(_macs, settings))
    # The first step is a warm-up.
    return [Result(n, seconds[n][1:], *memory[n], count(_counted_as(n)), limit) for n in names]


def describe(settings: Settings) -> str:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda: PyTorch finds no CUDA device")
    machine = f"{settings.threads} CPU thread(s), {torch.backends.cpu.get_cpu_capability()}"
    machine += f"; CMT uses {library.chosen().description}"
    if settings.device == "cuda":
        machine = torch.cuda.get_device_name()
    pooling = f", at most {settings.max_keys} keys" if settings.max_keys else ""
    compiled = ", compiled" if settings.compile else ""
    width, height = settings.image_size
    return (
        f"{'RetinaNets' if settings.detector else 'Backbones'}, {settings.mode}: batch "
        f"{settings.batch_size}, {width} wide, {height} high, {settings.amp or 'float32'}"
        f"{compiled}{pooling}; {machine}; torch {torch.__version__}"
    )


def table(results: Sequence[Result]) -> str:
    ours = results[0]
    rows = [["model", "median s", "range s", "its time / CMT's", "CMT's time / its", "extra MB"]]
    rows[0] += ["peak MB", f"share of {ours.limit / 1e9:,.0f} GMAC/s"]
    for result in results:
        megabytes = result.extra_megabytes, result.peak_megabytes
        rows.append(
            [
                result.model,
                f"{result.median:.3g}",
                f"{min(result.seconds):.3g} to {max(result.seconds):.3g}",
                f"{result.median / ours.median:.2f}",
                f"{ours.median / result.median:.2f}",
                *("not measured" if value is None else f"{value:.0f}" for value in megabytes),
                f"{result.share_of_limit:.0%}",
            ]
        )
    return AsciiTable(rows).table


def _exported(name: str, settings: Settings) -> bytes:
    require_onnx(f"--against {name}")
    if name.endswith("openvino") and not find_spec("openvino"):
        raise UserError(f"--against {name} needs OpenVINO. Install it with: pip install openvino")
    if settings.detector or settings.amp or settings.device != "cpu":
        raise UserError(f"--against {name}: times backbones only, in float32 on a CPU")
    return contenders.onnx_file(name, settings)


def _counted_as(name: str) -> str:
    if peer := peer_of(name):
        return f"{peer}-stock"
    return name if name == "all-keys" else "unfused"


def _macs(settings: Settings, name: str) -> int:
    from cmt_dense.analysis.cost import model_cost

    model = contenders.build(name, replace(settings, mode="inference"))
    one_image = model_cost(model, settings.image_size).total.macs
    return one_image * settings.batch_size * _PASSES[settings.mode]


def _product_rate(settings: Settings) -> float:
    threads = torch.get_num_threads()
    torch.set_num_threads(settings.threads)
    macs, steps = contenders.product_steps(settings)
    rate = max(macs / timed(step, settings.device) for step in steps)
    torch.set_num_threads(threads)
    return rate


def timed(step: Step, device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


class _Subject:
    """The one model of a worker process, kept between the parent's calls."""

    step: Step
    memory: PeakMemory

    @classmethod
    def create(cls, name: str, settings: Settings, onnx: bytes | None) -> None:
        torch.set_num_threads(settings.threads)
        torch.manual_seed(0)
        if name == "plain":
            os.environ[library.VARIABLE] = "off"
        if onnx:
            cls.step = contenders.onnx_step(name, onnx, settings)
        else:
            cls.step = contenders.model_step(name, settings)
        cls.memory = PeakMemory(settings.device)

    @classmethod
    def time_one_step(cls) -> float:
        return timed(cls.step, cls.memory.device)

    @classmethod
    def megabytes(cls) -> tuple[float | None, float | None]:
        return cls.memory.extra_megabytes(), cls.memory.peak_megabytes()
