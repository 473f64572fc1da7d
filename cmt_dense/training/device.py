"""Measures how much training a device can do, for the plan."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine import dist
from mmengine.device import get_device
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS
from torch import nn

from cmt_dense.errors import UserError
from cmt_dense.media.images import read_pages

_BEYOND_BACKBONE = 1.7  # a whole step's time, or its memory, relative to the backbone's
_TIMED_PASSES = 4
_TIMED_SIDE = 192
_TIMED_IMAGES = 4  # for each thread of a CPU, which would otherwise wait for Python
_MOST_TIMED_THREADS = 4
# A GPU is timed again on a batch that keeps it busy, or on as much of one as its memory holds.
_BUSY_IMAGES = {"cuda": 128, "mps": 32}
_TIMED_MEMORY_SHARE = 0.5
_NOT_TIMED = ("init_cfg", "pretrained", "in_channels")  # backbone settings to leave out


class Speed(NamedTuple):
    """What training with one backbone costs on one device, roughly."""

    pixels_per_second: float
    bytes_per_pixel: float = 0  # measured on CUDA alone
    least_seconds: float = 0  # of a step on a GPU, however small: launching takes that long


@dataclass(frozen=True)
class Device:
    type: str
    speeds: Mapping[str, Speed]  # by the backbone's name
    processes: int = 1
    free_bytes: float = math.inf
    # The seconds that loading an image takes, and the workers that do it beside the training.
    loading_seconds: float = 0
    workers: int = 0

    def seconds_per_sample(self, backbone: str, pixels: float, at_once: float) -> float:
        speed = self.speeds[backbone]
        computing = max(pixels / speed.pixels_per_second, speed.least_seconds / at_once)
        if self.workers:
            return max(computing, self.loading_seconds / self.workers)
        return computing + self.loading_seconds

    def free_samples(self, backbone: str, pixels: float) -> float:
        """Returns how many samples a step can take without lasting longer than with one."""
        if not self.workers:  # the step would wait for each one to load
            return 1
        when_busy = self.seconds_per_sample(backbone, pixels, at_once=math.inf)
        return self.speeds[backbone].least_seconds / when_busy

    def fitting_pixels(self, backbone: str) -> float:
        """Returns how many pixels can pass through the model at once."""
        bytes_per_pixel = self.speeds[backbone].bytes_per_pixel
        return self.free_bytes / bytes_per_pixel if bytes_per_pixel else math.inf


def measure_device(speeds: Mapping[str, Speed], image: Path | None, workers: int) -> Device:
    """Describes the current device. `image` is a typical one, whose loading is timed."""
    device = Device(get_device(), speeds, dist.get_world_size())
    if device.type == "cpu":  # where a step takes far longer than loading its images
        return device
    device = replace(device, loading_seconds=_loading_seconds(image), workers=workers)
    return replace(device, free_bytes=_free_bytes()) if device.type == "cuda" else device


def measure_speed(backbone: Mapping[str, Any]) -> Speed:
    """Times a few passes through a backbone alone.

    A whole model's loss may wait for the other processes, and only the first one plans.
    """
    device = get_device()
    settings = {name: value for name, value in backbone.items() if name not in _NOT_TIMED}
    model = revert_sync_batchnorm(MODELS.build(settings)).to(device).train()
    if device not in _BUSY_IMAGES:
        return _speed_with(model, _TIMED_IMAGES * min(torch.get_num_threads(), _MOST_TIMED_THREADS))
    small = _speed_with(model, _TIMED_IMAGES)
    least_seconds = _TIMED_IMAGES * _TIMED_SIDE**2 / small.pixels_per_second
    images = _BUSY_IMAGES[device]
    if device == "cuda":
        room = _TIMED_MEMORY_SHARE * _free_bytes() / small.bytes_per_pixel
        images = min(images, max(1, int(room / _TIMED_SIDE**2)))
    return _speed_with(model, images)._replace(least_seconds=least_seconds)


def _speed_with(model: nn.Module, images: int) -> Speed:
    device = get_device()
    inputs = torch.randn(images, 3, _TIMED_SIDE, _TIMED_SIDE, device=device)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(_TIMED_PASSES):
        started = time.perf_counter()
        torch.stack([level.mean() for level in model(inputs)]).sum().backward()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
    peak_bytes = torch.cuda.max_memory_allocated() if device == "cuda" else 0
    pixels = inputs[:, 0].numel() / _BEYOND_BACKBONE
    return Speed(pixels / min(times), peak_bytes / pixels)


def _free_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def _loading_seconds(image: Path | None) -> float:
    started = time.perf_counter()
    if image is not None:
        with suppress(UserError):  # the checks name it
            next(read_pages(image, None))
    return time.perf_counter() - started
