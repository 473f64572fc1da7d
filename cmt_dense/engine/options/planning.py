"""Picks the sizes and the length of a run from its data, its device and its time."""

import logging
import math
import time
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from mmengine import dist
from mmengine.config import Config
from mmengine.dataset import default_collate, pseudo_collate
from mmengine.device import get_device
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DATASETS, MODELS

from cmt_dense.data.datasets.jitter import canvas_side
from cmt_dense.data.media.header import Size
from cmt_dense.engine.options.weights import is_scratch
from cmt_dense.flags.commands import TrainOptions
from cmt_dense.runs.record import Setup
from cmt_dense.tasks import task_of
from cmt_dense.tasks.building import build_model, in_scope, quietly
from cmt_dense.tasks.image_size import Extent, crop_steps

USUAL_SECONDS = 3600  # which a run without --max-time is planned for
_WANTED_SAMPLES = 20_000  # images are shrunk until the time allows about this many
_WANTED_STEPS = 2500  # and the batch likewise
_OBJECTS_SHARE = 0.7  # of a crop's side, which a large object may span
_MOST_ZOOM = 2.5  # over the size that the time allows for whole images
_SCORED_SHARE = 0.3  # the val split's pixels over those trained on: about a tenth of the time
_MOST_EPOCHS, _MOST_STEPS = 300, 3000  # a run with time to spare ends at the later of the two
_BEYOND_BACKBONE = 1.7  # a step's time over the backbone's own
_TIMED_STEPS = 4
_SURPLUS = 1.1  # since --max-time can only shorten a schedule
_TIMED_SIDE = 192
_NOT_TIMED = ("init_cfg", "pretrained", "in_channels")  # of a backbone's settings


def plan_sizes(setup: Setup, options: TrainOptions, seconds: float) -> dict[str, Any]:
    """The sizes of the images, the crops and the batch, where they were left open."""
    cfg, task, tile = setup.cfg, task_of(setup.cfg), setup.record.tile
    size, split = options.size or tile, task.split_of(cfg, "train")
    if (size and options.batch_size) or split is None:
        return {}
    extent, pixels = task.extent(split), affordable_pixels(cfg.model.backbone, seconds)
    chosen: dict[str, Any] = {} if size else {"image_size": _image_size(extent, pixels)}
    images = extent.images * (max(1, math.prod(extent.typical) / math.prod(tile)) if tile else 1)
    samples, least = (
        pixels / math.prod(size or chosen["image_size"]),
        cfg.train_dataloader.batch_size,
    )
    doublings = (1, 2) if get_device() == "cpu" else (1, 2, 4, 8)
    room = min(samples / _WANTED_STEPS, images / 8) / dist.get_world_size()
    batch = max(least * n for n in doublings if n == 1 or least * n <= room)
    if not (size or is_scratch(options.pretrained)) and crop_steps(cfg):
        crop = options.crop_size or canvas_side(chosen["image_size"])
        val = task.split_of(cfg, "val")
        most_pixels = pixels * _SCORED_SHARE / max(1, len(val.files()) if val else 0)
        larger = _size_for_crops(extent, chosen["image_size"], crop, most_pixels)
        if larger[0] > chosen["image_size"][0]:
            chosen |= {"image_size": larger, "crop_size": crop}
    return chosen | {"batch_size": options.batch_size or batch}


def plan_epochs(cfg: Config, deadline: float) -> int:
    """As many as there is time for, up to a limit. `deadline` is on the monotonic clock."""
    steps = steps_per_epoch(cfg)
    affordable = affordable_steps(cfg, deadline) / steps
    return max(1, round(min(affordable, max(_MOST_EPOCHS, _MOST_STEPS / steps))))


def steps_per_epoch(cfg: Config) -> int:
    batch = cfg.train_dataloader.batch_size * dist.get_world_size()
    return math.ceil(len(_training_set(cfg)) / batch)


def affordable_steps(cfg: Config, deadline: float) -> float:
    """A few more than there is time for, by timing some real ones."""
    loader, dataset, times = cfg.train_dataloader, _training_set(cfg), []
    with quietly(logging.WARNING), in_scope(cfg):
        model = build_model(cfg).to(get_device()).train()
        optimizer = build_optim_wrapper(model, deepcopy(cfg.optim_wrapper))
        for _ in range(_TIMED_STEPS):
            started = time.perf_counter()
            np.random.seed(0)  # the same batch, since a run decodes most images only once
            rows = np.random.randint(len(dataset), size=loader.batch_size)
            batch = (default_collate if "collate_fn" in loader else pseudo_collate)(
                [dataset[n] for n in rows.tolist()]
            )
            # A GPU's images are loaded meanwhile, by other processes.
            started = started if get_device() == "cpu" else time.perf_counter()
            float(model.train_step(batch, optimizer)["loss"].detach())
            times.append(time.perf_counter() - started)
    return (deadline - time.monotonic()) / min(times) * _SURPLUS


def _training_set(cfg: Config) -> Any:
    with quietly(logging.WARNING), in_scope(cfg):
        return DATASETS.build(deepcopy(cfg.train_dataloader.dataset))


def affordable_pixels(backbone: Any, seconds: float) -> float:
    """That training can take in, roughly, by a few passes through the backbone."""
    device = get_device()
    model = MODELS.build({k: v for k, v in backbone.items() if k not in _NOT_TIMED}).to(device)
    inputs = torch.randn(4 if device == "cpu" else 32, 3, _TIMED_SIDE, _TIMED_SIDE, device=device)
    times = []
    for _ in range(_TIMED_STEPS):
        started = time.perf_counter()
        torch.stack([level.mean() for level in model(inputs)]).sum().backward()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
    rate = inputs[:, 0].numel() / min(times) / _BEYOND_BACKBONE
    return rate * max(seconds, 1) * dist.get_world_size()


def _image_size(extent: Extent, pixels: float) -> Size:
    """As large as the objects need and the time allows, and never larger than the images."""
    long, short = max(extent.typical), min(extent.typical)
    affordable = math.sqrt(pixels / _WANTED_SAMPLES * long / short)
    return _fitted(extent, max(min(extent.needed_side, affordable), extent.sides[0]))


def _size_for_crops(extent: Extent, whole: Size, crop: int, most_pixels: float) -> Size:
    """A step costs what its crops cost, so small objects can be shown larger than in `whole`."""
    zoom = min(_MOST_ZOOM, math.sqrt(most_pixels / math.prod(whole)))
    fitting = _OBJECTS_SHARE * crop / extent.large_share
    return _fitted(extent, min(extent.needed_side, fitting, zoom * max(whole)))


def _fitted(extent: Extent, side: float) -> Size:
    """The images' shape at that longer side, within their limits."""
    long, short = max(extent.typical), min(extent.typical)
    side = min(side, extent.sides[1], long)
    width, height = (max(1, int(np.round(x / 32))) * 32 for x in (side, side * short / long))
    return width, height
