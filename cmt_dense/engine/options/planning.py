"""Picks the sizes and the length of a run from its data, its device and its time."""

import math
import time
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from mmengine import dist
from mmengine.device import get_device
from mmengine.registry import MODELS

from cmt_dense.data.media.header import Size
from cmt_dense.flags.commands import TrainOptions
from cmt_dense.runs.record import Setup
from cmt_dense.tasks import task_of
from cmt_dense.tasks.image_size import Extent

USUAL_SECONDS = 3600  # which a run without --max-time is planned for
_WANTED_SAMPLES = 12_000  # images are shrunk until the time allows about this many
_WANTED_STEPS = 2500  # and the batch likewise
_MOST_EPOCHS, _MOST_STEPS = 300, 3000  # a run with time to spare ends at the later of the two
_BEYOND_BACKBONE = 1.6  # a step's time over the backbone's own
_SURPLUS = 1.15  # --max-time can shorten a schedule, and not lengthen it
_TIMED_SIDE = 192


def plan_sizes(setup: Setup, options: TrainOptions, seconds: float) -> dict[str, Any]:
    """Values for the flags that were left open, for a run of so many seconds."""
    cfg, task, tile = setup.cfg, task_of(setup.cfg), setup.record.tile
    is_open = [options.size or tile, options.batch_size, options.epochs].count(None)
    if not is_open or (split := task.split_of(cfg, "train")) is None:
        return {}
    extent, pixels = task.extent(split), affordable_pixels(cfg.model.backbone, seconds)
    size = options.size or tile or _image_size(extent, pixels)
    images = extent.images * (max(1, math.prod(extent.typical) / math.prod(tile)) if tile else 1)
    samples, least = pixels / math.prod(size), cfg.train_dataloader.batch_size
    doublings = (1, 2) if get_device() == "cpu" else (1, 2, 4, 8)
    room = min(samples / _WANTED_STEPS, images / 8) / dist.get_world_size()
    batch = options.batch_size or max(least * n for n in doublings if n == 1 or least * n <= room)
    chosen = {"batch_size": batch, "epochs": epochs_for(samples, images, batch, options)}
    chosen |= {} if tile else {"image_size": size}
    return {name: value for name, value in chosen.items() if getattr(options, name) is None}


def epochs_for(samples: float, images: float, batch: int, options: TrainOptions) -> int:
    most = max(_MOST_EPOCHS, _MOST_STEPS * batch * dist.get_world_size() / images)
    return max(1, round(min(most, samples / images * (_SURPLUS if options.max_time else 1))))


def affordable_pixels(backbone: Any, seconds: float) -> float:
    """That training can take in, by a few passes through the backbone."""
    settings, device = deepcopy(backbone) | {"init_cfg": None}, torch.device(get_device())
    with torch.random.fork_rng(devices=[]):
        model = MODELS.build({k: v for k, v in settings.items() if k != "norm_cfg"}).to(device)
        shape = (4 if device.type == "cpu" else 32, model.in_channels, _TIMED_SIDE, _TIMED_SIDE)
        inputs, times = torch.randn(shape, device=device), []
        for _ in range(3):
            started = time.perf_counter()
            torch.stack([level.mean() for level in model(inputs)]).sum().backward()
            next(model.parameters()).grad.sum().item()  # waits for a GPU
            times.append(time.perf_counter() - started)
    rate = inputs[:, 0].numel() / min(times) / _BEYOND_BACKBONE
    return rate * max(seconds, 1) * dist.get_world_size()


def _image_size(extent: Extent, pixels: float) -> Size:
    """As large as the objects need and the time allows, and never larger than the images."""
    long, short = max(extent.typical), min(extent.typical)
    affordable = math.sqrt(pixels / _WANTED_SAMPLES * long / short)
    side = min(max(min(extent.needed_side, affordable), extent.sides[0]), extent.sides[1], long)
    width, height = (max(1, int(np.round(x / 32))) * 32 for x in (side, side * short / long))
    return width, height
