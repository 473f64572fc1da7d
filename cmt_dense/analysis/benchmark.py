"""Times backbones against each other, and measures the memory that running each one adds.

Each model lives in a process of its own, so that none inherits another's heap. They take turns,
so that a change in the machine's load falls on all of them.
"""

import multiprocessing
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from rich.progress import track
from terminaltables import AsciiTable
from torch import nn

from cmt_dense.analysis.memory import PeakMemory
from cmt_dense.analysis.naive import NaiveCMT
from cmt_dense.errors import UserError
from cmt_dense.models import CMT

_PEERS = {
    "pvtv2-b2": {
        "type": "PyramidVisionTransformerV2",
        "embed_dims": 64,
        "num_layers": [3, 4, 6, 3],
        "drop_path_rate": 0.0,
    },
    "swin-t": {"type": "SwinTransformer", "drop_path_rate": 0.0},
    "resnet-50": {"type": "ResNet", "depth": 50, "norm_eval": False},
}
RIVALS = ("naive", *_PEERS)
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, None: None}


@dataclass(frozen=True, kw_only=True)
class Settings:
    arch: str = "s"
    image_size: Sequence[int] = (1344, 800)  # width, height
    batch_size: int = 1
    mode: str = "inference"  # or "train": a forward and a backward pass
    device: str = "cpu"
    amp: str | None = None
    threads: int = 1
    repeats: int = 3


@dataclass(frozen=True)
class Result:
    model: str
    seconds: list[float]
    extra_megabytes: float | None  # the peak, above the built model and its input

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def compare(settings: Settings, rivals: Sequence[str]) -> list[Result]:
    """CMT's result, and then each rival's."""
    names = [f"cmt-{settings.arch}", *dict.fromkeys(rivals)]
    spawn = multiprocessing.get_context("spawn")
    seconds: dict[str, list[float]] = {name: [] for name in names}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        for name, worker in workers.items():
            worker.submit(_Subject.create, name, settings).result()
        for name in track(names * (1 + settings.repeats), "Timing", transient=True):
            seconds[name].append(workers[name].submit(_Subject.time_one_pass).result())
        return [
            # The first pass is a warm-up.
            Result(name, seconds[name][1:], worker.submit(_Subject.extra_megabytes).result())
            for name, worker in workers.items()
        ]


def describe(settings: Settings) -> str:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda: PyTorch finds no CUDA device")
    machine = f"{settings.threads} CPU thread(s), {torch.backends.cpu.get_cpu_capability()}"
    if settings.device == "cuda":
        machine = torch.cuda.get_device_name()
    width, height = settings.image_size
    return (
        f"Backbones, {settings.mode}: batch {settings.batch_size}, {width} wide, {height} high, "
        f"{settings.amp or 'float32'}; {machine}; torch {torch.__version__}"
    )


def table(results: Sequence[Result]) -> str:
    ours = results[0]
    rows = [["model", "median s", "range s", "its time / CMT's", "CMT's time / its", "extra MB"]]
    rows += [
        [
            result.model,
            f"{result.median:.3g}",
            f"{min(result.seconds):.3g} to {max(result.seconds):.3g}",
            f"{result.median / ours.median:.2f}",
            f"{ours.median / result.median:.2f}",
            "not measured" if result.extra_megabytes is None else f"{result.extra_megabytes:.0f}",
        ]
        for result in results
    ]
    return AsciiTable(rows).table


class _Subject:
    """The one model of a worker process, kept between the parent's calls."""

    settings: Settings
    model: nn.Module
    images: torch.Tensor
    memory: PeakMemory

    @classmethod
    def create(cls, name: str, settings: Settings) -> None:
        torch.set_num_threads(settings.threads)
        torch.manual_seed(0)
        width, height = settings.image_size
        cls.settings = settings
        cls.model = _build(name, settings.arch).to(settings.device)
        cls.model.train(settings.mode == "train")
        cls.images = torch.randn(settings.batch_size, 3, height, width, device=settings.device)
        cls.memory = PeakMemory(settings.device)

    @classmethod
    def time_one_pass(cls) -> float:
        device, dtype = cls.settings.device, _DTYPES[cls.settings.amp]
        training = cls.settings.mode == "train"
        cls.model.zero_grad()
        start = time.perf_counter()
        with torch.set_grad_enabled(training), torch.autocast(device, dtype, dtype is not None):
            maps = cls.model(cls.images)
        if training:
            torch.stack([level.float().square().mean() for level in maps]).sum().backward()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    @classmethod
    def extra_megabytes(cls) -> float | None:
        return cls.memory.extra_megabytes()


def _build(name: str, arch: str) -> nn.Module:
    if name in _PEERS:
        from mmdet.registry import MODELS

        return MODELS.build(_PEERS[name])
    return NaiveCMT(CMT(arch)) if name == "naive" else CMT(arch)
