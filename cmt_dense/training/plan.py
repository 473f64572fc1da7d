"""Picks the sizes and the length of a run from its data, its device and its time."""

import logging
import math
import os
import time
from copy import deepcopy
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import dist
from mmengine.config import Config
from mmengine.dataset import default_collate, pseudo_collate
from mmengine.device import get_device
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DATASETS, MODELS

from cmt_dense import shipped
from cmt_dense.compat.checkpoint import DownloadError, read_checkpoint
from cmt_dense.console import say, warn
from cmt_dense.data.mm.jitter import canvas_side
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.models.variants import title_of
from cmt_dense.options.commands import TrainOptions
from cmt_dense.options.wording import has_command_line, invocation
from cmt_dense.runs import work_dir
from cmt_dense.runs.record import RunRecord, Setup
from cmt_dense.tasks import task_of
from cmt_dense.tasks.building import build_model, in_scope, quietly
from cmt_dense.tasks.data import check_config_data
from cmt_dense.tasks.image_size import Extent, crop_steps
from cmt_dense.training.configure import apply_options, fit_pixels, holding_windows
from cmt_dense.training.recipes import starts_from_scratch
from cmt_dense.training.resuming import checkpoint_to_resume
from cmt_dense.training.weights import NONE, PUBLISHED, SHIPPED, is_scratch, variant_at, weights_at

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

_LARGER = ("s", "ti")  # the authors' variants that the plan may take, largest first
# The pixels that one must be able to train on, to overtake the shipped detector.
_PIXELS_TO_OVERTAKE = 2e9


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


def choose_start(options: TrainOptions, seconds: float) -> dict[str, Any]:
    """The values of --arch and --pretrained, for a run of so many seconds."""
    if options.backbone:
        return {}
    if starts_from_scratch(options):
        if options.pretrained is None:
            say(f"{title_of(str(options.arch))} has no weights, so it starts from scratch")
        arch = options.arch or ("n" if get_device() == "cpu" else "ti")
        return {"arch": arch, "pretrained": options.pretrained or NONE}
    if options.pretrained is not None:
        return _as_asked(os.fspath(options.pretrained), options.arch)
    if options.arch not in (None, shipped.ARCH):
        return _as_asked(PUBLISHED, options.arch)
    if options.arch is None and (larger := _larger_start(seconds)):
        return larger
    say(f"Starting from the {title_of(shipped.ARCH)} weights that ship with cmt-dense")
    return {"arch": shipped.ARCH, "pretrained": SHIPPED}


def _as_asked(source: str, arch: str | None) -> dict[str, Any]:
    if source == PUBLISHED:
        arch = arch or ("ti" if get_device() == "cpu" else "s")
    try:
        if arch is None:
            arch = variant_at(source)
        else:
            read_checkpoint(weights_at(source, arch))
    except DownloadError as error:
        raise UserError(
            f"{error}. Fetch the weights another way and pass --pretrained FILE, or leave out "
            "--arch and --pretrained to start from the shipped ones"
        ) from error
    return {"arch": arch, "pretrained": source}


def _larger_start(seconds: float) -> dict[str, Any] | None:
    """The authors' largest variant that the device and the time favour, if it can be fetched."""
    arch = None
    for each in reversed(_LARGER):
        if affordable_pixels({"type": "CMT", "arch": each}, seconds) < _PIXELS_TO_OVERTAKE:
            break
        arch = each
    if arch is None:
        return None
    try:
        read_checkpoint(weights_at(PUBLISHED, arch))
    except DownloadError as error:
        warn(
            f"there is time for {title_of(arch)}, but its authors' weights cannot be fetched: "
            f"{error}. If you have the file, pass --pretrained FILE"
        )
        return None
    say(f"Starting from the ImageNet weights that {title_of(arch)}'s authors published")
    return {"arch": arch, "pretrained": PUBLISHED}


def filled_in(setup: Setup, options: TrainOptions, started: float) -> TrainOptions:
    deadline = started + float(options.max_time or USUAL_SECONDS)

    def tried(options: TrainOptions) -> Setup:
        apply_options(trial := deepcopy(setup), options, RunRecord())
        return trial

    # Any refusal comes before a download.
    checkpoint_to_resume(setup.cfg, options.resume)
    tried(replace(options, arch=None, pretrained=None, backbone=None))
    options = replace(options, **choose_start(options, deadline - time.monotonic()))
    options = replace(options, **plan_sizes(tried(options), options, deadline - time.monotonic()))
    if options.epochs is None:
        check_config_data(trial := tried(options), ["train", "val"], not options.skip_image_check)
        fit_pixels(trial, options, RunRecord(), is_resumed=False)
        with work_dir.claimed(Path(trial.cfg.work_dir)), holding_windows(trial):
            options = replace(options, epochs=plan_epochs(trial.cfg, deadline))
        setup.record.fills_time = True
    say(f"This is the same as:\n  {_command(Path(setup.cfg.filename).stem, options)}")
    return options


def _command(config: str, options: TrainOptions) -> str:
    """One that names all that was chosen."""
    given = {
        each.name: value
        for each in fields(options)
        if each.metadata and (value := getattr(options, each.name)) != each.default
    }
    if settings := given.get("cfg_options"):
        listed = [f"{key}={value}" for key, value in settings.items()]
        given["cfg_options"] = listed if has_command_line() else settings
    if options.max_time:
        given["max_time"] = f"{float(options.max_time):g}s"
    return invocation("train", config, **given)
