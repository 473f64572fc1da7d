"""Makes every choice that a `train` without a config leaves open.

`plan_run` is a pure function of the options, the data's extent and a measured device. So tests
compare plans, and need not train.
"""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import numpy as np
from mmengine import dist
from mmengine.config import Config
from mmengine.device import get_device

from cmt_dense import shipped
from cmt_dense.compat.checkpoint import DownloadError, read_checkpoint
from cmt_dense.console import warn
from cmt_dense.data.dataset import Dataset
from cmt_dense.data.mm.jitter import USUAL_AREA, canvas_side
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.models.variants import title_of
from cmt_dense.options.commands import TrainOptions
from cmt_dense.options.declaring import StrPath
from cmt_dense.options.wording import has_command_line, invocation
from cmt_dense.runner.runner import workers_on_cuda
from cmt_dense.runs.record import Setup
from cmt_dense.tasks.data import data_of
from cmt_dense.tasks.data.base import Extent
from cmt_dense.tasks.image_size import crop_steps
from cmt_dense.training.configure import tile_size, timm_backbone
from cmt_dense.training.device import Device, Speed, measure_device, measure_speed
from cmt_dense.training.recipes import starts_from_scratch
from cmt_dense.training.weights import NONE, PUBLISHED, SHIPPED, is_scratch, variant_at, weights_at

USUAL_SECONDS = 3600  # the planned length of a run without --max-time
# Under --max-time the clock sets the pace, and can only shorten a schedule. So the schedule is
# planned this many times as long as the estimate. A real step has been twice as fast as that.
SPARE_STEPS = 3
# The larger published variants that the plan may choose, and how many pixels one of them must
# train on to beat the shipped detector. A ResNet-18 had nearly caught up at a fifth of that.
_LARGER = ("ti", "s")
_PIXELS_TO_OVERTAKE = 1e10
_WANTED_SAMPLES = 20_000  # images are shrunk until the time allows about this many
# The shipped detector needs fewer: this many passes over the data, and at least this many images.
_TUNING_PASSES = 4
_TUNING_SAMPLES = 4000
_WANTED_STEPS = 2500  # the batch stays small enough for about this many steps
_OBJECTS_SHARE = 0.7  # the share of a crop's side that a large object may span
_MOST_ENLARGEMENT = 2  # of the images, for labels that are too thin even at their own size
_MOST_GROWTH = 1.5  # of a crop's side, for long objects
_TILED = 1.5  # labels that need this many times the largest image size are learned in windows
_TILE = 512
_TRAINED = "trained"  # stands for the backbone of the model to fine-tune
_MOST_ZOOM = 2.5  # relative to the size that the time allows for whole images
_ENLARGING_ZOOM = 1.5  # the same, where that enlarges the images
_SCORED_SHARE = 0.3  # the most val pixels per training pixel: about a tenth of the time
_MEMORY_SHARE = 0.8  # the share of the device's free memory that a step may take
# A run with time to spare ends at the later of these.
_MOST_EPOCHS = 300
_MOST_STEPS = 3000


@dataclass(frozen=True)
class Plan:
    """The values chosen for `train`'s options. None leaves an option as it is."""

    arch: str | None
    pretrained: StrPath | None
    image_size: Size | None
    crop_size: int | None
    tile: list[int] | None
    batch_size: int
    accumulate: int | None
    epochs: int
    reasons: tuple[str, ...] = field(compare=False)  # a sentence for each choice that was made

    def applied_to(self, options: TrainOptions) -> TrainOptions:
        chosen = {k: v for k, v in vars(self).items() if k != "reasons" and v is not None}
        return replace(options, **chosen)


def plan_run(
    options: TrainOptions,
    recipe: Config,
    extent: Extent,
    device: Device,
    seconds: float,
    stored_tile: Size | None = None,
) -> Plan:
    """Plans a run that takes about `seconds`. Options that the user gave stay as they are."""
    seconds = max(seconds, 1) * device.processes
    reasons: list[str] = []
    arch, pretrained = _start(options, device, seconds, reasons)
    backbone = options.backbone or arch or _TRAINED
    pixels = device.speeds[backbone].pixels_per_second * seconds
    fitting_pixels = _MEMORY_SHARE * device.fitting_pixels(backbone)
    tile = tile_size(recipe, options, stored_tile)
    chosen_tile = None
    if (
        not (tile or options.size)
        and min(extent.least_side, max(extent.typical)) > _TILED * extent.sides[1]
    ):
        tile = (_TILE, _TILE)
        chosen_tile = [_TILE]
        reasons.append(f"Windows of {_TILE} keep the labels that would vanish in a whole image")
    image_pixels = min(pixels / _wanted_samples(extent, pretrained), fitting_pixels)
    size = options.size or tile or _image_size(extent, image_pixels)
    images: float = extent.images
    if tile:
        images *= max(1, math.prod(extent.typical) / math.prod(tile))
    steps_of_one = pixels / math.prod(size) / _WANTED_STEPS

    image_size = crop_size = None
    sample_pixels = math.prod(size)
    if steps := crop_steps(recipe):
        area = max(steps[0].get("area", 0), USUAL_AREA)
        crop = options.crop_size or canvas_side(size, area)
        sample_pixels = crop**2
        crop_size = crop if options.finetune else None  # its config has the earlier run's
    if not (options.size or tile):
        image_size = size
        reason = "is as large as the labels need, and as the time allows"
        if steps and not is_scratch(pretrained):
            larger = _size_for_crops(
                extent, size, crop, pixels * _SCORED_SHARE / max(1, extent.scored)
            )
            if larger[0] > size[0]:
                image_size = larger
                crop_size = crop
                reason = f"shows small objects larger, in crops of {crop} that cost no more"
        least = _fitted(extent, extent.least_side, _MOST_ENLARGEMENT)
        if least[0] > image_size[0]:
            image_size = least
            reason = "keeps the thinnest labels visible"
            if steps:
                # A crop must show half of a long object, and more costs too many steps. On lines
                # of 500 pixels, crops of 128, 256 and the whole line gave AP50 0, 0.6 and 0.3.
                span = least[0] * extent.large_share if extent.large_share <= 1 else 0
                grown = np.clip(_MOST_GROWTH * crop, span / 2, span)
                crop_size = options.crop_size or max(crop, 32 * round(grown / 32))
            sample_pixels = crop_size**2 if crop_size else math.prod(least)
            steps_of_one = min(steps_of_one, 2 * pixels / sample_pixels / _WANTED_STEPS)
        reasons.append("An image size of {} by {} ".format(*image_size) + reason)

    fitting_images = fitting_pixels / sample_pixels
    batch = options.batch_size
    if batch is None:
        free = device.free_samples(backbone, sample_pixels)
        room = min(max(steps_of_one / device.processes, free), images / 8 / device.processes)
        batch = _batch_size(recipe, device, min(room, fitting_images * (options.accumulate or 1)))
        reasons.append(f"A batch of {batch} leaves enough steps, for this data and this time")
    parts = options.accumulate
    if parts is None and batch > fitting_images:
        parts = math.ceil(batch / max(1, math.floor(fitting_images)))
        reasons.append(f"Each batch passes in {parts} parts, to fit the device's free memory")

    epochs = options.epochs
    if epochs is None:
        at_once = batch / (parts or 1)
        affordable = seconds / device.seconds_per_sample(backbone, sample_pixels, at_once) / images
        affordable *= SPARE_STEPS if options.max_time else 1
        most = max(_MOST_EPOCHS, _MOST_STEPS / math.ceil(images / batch / device.processes))
        epochs = max(1, round(min(affordable, most)))
        reasons.append(_length_reason(epochs, affordable >= most, bool(options.max_time)))
    return Plan(
        arch, pretrained, image_size, crop_size, chosen_tile, batch, parts, epochs, tuple(reasons)
    )


def make_plan(setup: Setup, options: TrainOptions, dataset: Dataset[Any], deadline: float) -> Plan:
    """Measures the data and the device, plans, and fetches the weights that the plan takes.

    `deadline` is on the monotonic clock.
    """
    cfg = setup.cfg
    extent = data_of(cfg).extent(dataset)
    if options.arch is None and options.pretrained is not None and not options.backbone:
        options = replace(options, arch=_fetching(partial(variant_at, options.pretrained)))
    workers = (
        workers_on_cuda(cfg, "train_dataloader") if options.workers is None else options.workers
    )
    speeds = _speeds(cfg, options, (deadline - time.monotonic()) * dist.get_world_size())
    device = measure_device(speeds, extent.example, workers)
    plan = plan_run(options, cfg, extent, device, deadline - time.monotonic(), setup.record.tile)
    if plan.pretrained is None or is_scratch(plan.pretrained):
        return plan
    fetch = partial(read_checkpoint, weights_at(os.fspath(plan.pretrained), plan.arch))
    if options.arch or options.pretrained:
        _fetching(fetch)
        return plan
    try:
        fetch()
    except DownloadError as error:
        warn(
            f"there is time for {title_of(str(plan.arch))}, but its authors' weights cannot be "
            f"fetched: {error}. If you have the file, pass --pretrained FILE"
        )
        device = replace(device, speeds={shipped.ARCH: speeds[shipped.ARCH]})
        return plan_run(options, cfg, extent, device, deadline - time.monotonic())
    return plan


def describe_plan(plan: Plan, recipe: str | None, options: TrainOptions) -> str:
    """Returns the plan's reasons, and a command that repeats it."""
    command = _command(recipe, plan.applied_to(options))
    return "\n".join([*plan.reasons, "This is the same as:", f"  {command}"])


def _named_start(options: TrainOptions, device_type: str) -> tuple[str | None, StrPath | None]:
    """Returns the --arch and the --pretrained that follow from the options alone."""
    on_cpu = device_type == "cpu"
    if options.backbone:
        return None, options.pretrained
    if starts_from_scratch(options):
        return options.arch or ("n" if on_cpu else "ti"), options.pretrained or NONE
    if options.pretrained == PUBLISHED:
        return options.arch or ("ti" if on_cpu else "s"), PUBLISHED
    if options.arch in (None, shipped.ARCH):
        return shipped.ARCH, options.pretrained or SHIPPED
    return options.arch, options.pretrained or PUBLISHED


def _is_start_open(options: TrainOptions) -> bool:
    return not (options.arch or options.pretrained or options.backbone)


def _can_overtake(speed: Speed | None, seconds: float) -> bool:
    return speed is not None and speed.pixels_per_second * seconds >= _PIXELS_TO_OVERTAKE


def _start(
    options: TrainOptions, device: Device, seconds: float, reasons: list[str]
) -> tuple[str | None, StrPath | None]:
    if options.finetune:
        return None, None
    larger = [arch for arch in _LARGER if _can_overtake(device.speeds.get(arch), seconds)]
    if larger and _is_start_open(options):
        title = title_of(larger[-1])
        reasons.append(f"Starting from the ImageNet weights that {title}'s authors published")
        return larger[-1], PUBLISHED
    arch, pretrained = _named_start(options, device.type)
    if options.pretrained is None and pretrained == SHIPPED:
        reasons.append(f"Starting from the {title_of(str(arch))} weights that ship with cmt-dense")
    elif options.pretrained is None and pretrained == NONE:
        reasons.append(f"{title_of(str(arch))} has no weights, so it starts from scratch")
    return arch, pretrained


def _speeds(recipe: Config, options: TrainOptions, seconds: float) -> dict[str, Speed]:
    """Times each backbone that the plan may choose, stopping at the first that is too slow."""
    cmt = recipe.model.backbone
    if options.finetune:
        return {_TRAINED: measure_speed(cmt)}
    if options.backbone:
        return {options.backbone: measure_speed(timm_backbone(cmt, options.backbone))}
    arch = str(_named_start(options, get_device())[0])
    stem = {"frozen_stages": -1} if starts_from_scratch(options) else {}
    speeds = {arch: measure_speed({**cmt, **stem, "arch": arch})}
    if not _is_start_open(options):
        return speeds
    for larger in _LARGER:
        if not _can_overtake(speeds[arch], seconds):
            break
        arch = larger
        speeds[arch] = measure_speed({**cmt, "arch": arch})
    return speeds


def _fetching(read: Callable[[], Any]) -> Any:
    """Reads weights that the user asked for, and says what to do if they cannot be fetched."""
    try:
        return read()
    except DownloadError as error:
        raise UserError(
            f"{error}. Fetch the weights another way and pass --pretrained FILE, or leave out "
            "--arch and --pretrained to start from the shipped ones"
        ) from error


def _batch_size(recipe: Config, device: Device, room: float) -> int:
    """Doubles the recipe's batch while there is room for that."""
    least = recipe.train_dataloader.batch_size
    # A run to fine-tune has the batch that its own plan chose.
    least = min(least, (recipe.get("auto_scale_lr") or {}).get("base_batch_size", least))
    factors = (2,) if device.type == "cpu" else (2, 4, 8)
    return max((least * factor for factor in factors if least * factor <= room), default=least)


def _length_reason(epochs: int, is_capped: bool, has_budget: bool) -> str:
    if is_capped:
        return f"{epochs} epochs are as many as are worth training"
    if has_budget:
        return f"The schedule has {epochs} epoch(s), and the clock paces it to end at --max-time"
    return f"{epochs} epoch(s) should fit in an hour"


def _wanted_samples(extent: Extent, pretrained: StrPath | None) -> int:
    has_objects = math.isfinite(extent.large_share)
    if pretrained != SHIPPED or not has_objects:
        return _WANTED_SAMPLES
    return min(max(_TUNING_PASSES * extent.images, _TUNING_SAMPLES), _WANTED_SAMPLES)


def _image_size(extent: Extent, most_pixels: float) -> Size:
    """Returns a size as large as the objects need, and as the time and the memory allow."""
    aspect = max(extent.typical) / min(extent.typical)
    affordable = math.sqrt(most_pixels * aspect)
    return _fitted(extent, max(min(extent.needed_side, affordable), extent.sides[0]))


def _size_for_crops(extent: Extent, whole: Size, crop: int, most_pixels: float) -> Size:
    """Returns an image size that shows small objects larger than the size `whole` does.

    That makes a step no slower, since its cost depends only on the crops. Enlarging an image adds
    no detail, but gives each object more points of the finest map.
    """
    zoom = min(_MOST_ZOOM, math.sqrt(most_pixels / math.prod(whole)))
    fitting = _OBJECTS_SHARE * crop / extent.large_share
    enlargement = max(1, _ENLARGING_ZOOM * max(whole) / max(extent.typical))
    return _fitted(extent, min(extent.needed_side, fitting, zoom * max(whole)), enlargement)


def _fitted(extent: Extent, side: float, most_enlargement: float = 1) -> Size:
    """Returns a size of the images' shape with about that longer side, within their limits."""
    long = max(extent.typical)
    short = min(extent.typical)
    side = min(side, extent.sides[1], most_enlargement * long)
    width, height = (max(1, int(np.round(x / 32))) * 32 for x in (side, side * short / long))
    return width, height


def _command(config: str | None, options: TrainOptions) -> str:
    """Returns a `train` command that spells out every choice."""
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
    return invocation("train", *filter(None, [config]), **given)
