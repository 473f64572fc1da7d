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

from cmt_dense.errors import UserError
from cmt_dense.media.images import read_pages

_BEYOND_BACKBONE = 1.7  # a whole step's time, or its memory, relative to the backbone's
_TIMED_PASSES = 4
_TIMED_SIDE = 192
_NOT_TIMED = ("init_cfg", "pretrained", "in_channels")  # backbone settings to leave out


class Speed(NamedTuple):
    """What training with one backbone costs on one device, roughly."""

    pixels_per_second: float
    bytes_per_pixel: float = 0  # measured on CUDA alone


@dataclass(frozen=True)
class Device:
    type: str
    speeds: Mapping[str, Speed]  # by the backbone's name
    processes: int = 1
    free_bytes: float = math.inf
    # The seconds that loading an image takes, and the workers that do it beside the training.
    loading_seconds: float = 0
    workers: int = 0

    def seconds_per_sample(self, backbone: str, pixels: float) -> float:
        computing = pixels / self.speeds[backbone].pixels_per_second
        if self.workers:
            return max(computing, self.loading_seconds / self.workers)
        return computing + self.loading_seconds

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
    if device.type != "cuda":
        return device
    torch.cuda.empty_cache()
    return replace(device, free_bytes=torch.cuda.mem_get_info()[0])


def measure_speed(backbone: Mapping[str, Any]) -> Speed:
    """Times a few passes through a backbone alone.

    A whole model's loss may wait for the other processes, and only the first one plans.
    """
    device = get_device()
    settings = {name: value for name, value in backbone.items() if name not in _NOT_TIMED}
    model = revert_sync_batchnorm(MODELS.build(settings)).to(device).train()
    inputs = torch.randn(4 if device == "cpu" else 32, 3, _TIMED_SIDE, _TIMED_SIDE, device=device)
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


def _loading_seconds(image: Path | None) -> float:
    started = time.perf_counter()
    if image is not None:
        with suppress(UserError):  # the checks name it
            next(read_pages(image, None))
    return time.perf_counter() - started
