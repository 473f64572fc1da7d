"""Reads and changes the sizes in a config's pipelines, and finds the typical image size."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmt_dense.data.files import IMAGE_SUFFIXES
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.media.images import read_header
from cmt_dense.models.variants import STRIDES
from cmt_dense.runs.config_tree import LOADERS, dicts_in, type_name

# The (width, height) fields of mmcv's, mmdet's and mmseg's transforms.
_SCALE_FIELDS = ("scale", "scales", "img_scale")
_CROP_FIELDS = ("crop_size", "size")
_CROPPING = ("cmt_dense.Mosaic", "cmt_dense.ScaledCrop")
_RANGED = "absolute_range"  # such a crop gives the least and the most of either side
SAMPLED_IMAGES = 201
_LEAST_SIDE = 4  # one cell of CMT's finest map


def resize_step(cfg: Config) -> Any:
    """Returns the evaluation's Resize step, or None if it has none with a (width, height)."""
    steps = dicts_in(cfg.get("test_dataloader") or cfg.get("val_dataloader"))
    step = next((s for s in steps if type_name(s) == "Resize" and "scale" in s), None)
    return step if step and isinstance(step["scale"], list | tuple) else None


def require_usable_size(size: Sequence[int]) -> None:
    if min(size) < _LEAST_SIDE:
        raise UserError(f"--image-size {size[0]} {size[1]}: a side must be {_LEAST_SIDE} or more")


def scale_pipelines(cfg: Config, size: Sequence[int], by_short_side: bool = False) -> None:
    """Makes `size` the test size, and changes every other size of the pipelines in proportion."""
    require_usable_size(size)
    if (resize := resize_step(cfg)) is None:
        raise UserError("--image-size needs a test pipeline with Resize(scale=(width, height))")

    old = resize["scale"]
    by_side = [new / before for new, before in zip(size, old, strict=True)]
    ratios = dict.fromkeys(_SCALE_FIELDS + _CROP_FIELDS, by_side)
    roots = [cfg.get(name) for name in (*LOADERS, "tta_pipeline", "custom_hooks")]
    if by_short_side:
        # mmseg's scales, such as 2048×512, fix the short side alone, and its crops follow that.
        ratios |= dict.fromkeys((*_CROP_FIELDS, "stride"), [min(size) / min(old)] * 2)
        roots += [cfg.model.get("data_preprocessor"), cfg.model.get("test_cfg")]
    for step in dicts_in(cfg.model.get("data_preprocessor")):
        if type_name(step) == "BatchFixedSizePad":  # Mask2Former's, which is (height, width)
            # The preprocessor pads to this multiple first, so the fixed size must be one too.
            multiple = cfg.model.data_preprocessor.get("pad_size_divisor", 1)
            sides = _scaled(step["size"], by_side[::-1])
            if any(each.get("crop_type") == _RANGED for each in dicts_in(roots)):
                sides = (max(sides), max(sides))
            step["size"] = tuple(side + -side % multiple for side in sides)
    # Loaders often share one pipeline, which must be scaled only once.
    for step in {id(step): step for step in dicts_in(roots)}.values():
        for field in ratios.keys() & step.keys():
            step[field] = _scaled(step[field], ratios[field])
        if step.get("crop_type") == _RANGED:
            step["crop_size"] = tuple(sorted(step["crop_size"]))


def crop_steps(cfg: Config) -> list[Any]:
    """Returns the training steps that cut square crops, which the light configs have."""
    steps = dicts_in(cfg.get("train_dataloader"))
    return [step for step in steps if step.get("type") in _CROPPING]


def set_crop_size(cfg: Config, side: int) -> None:
    """Sets the crop size as a share of the image's area, so that --image-size scales it too."""
    if not (steps := crop_steps(cfg)):
        raise UserError(f"--crop-size needs a config that trains with {' or '.join(_CROPPING)}")
    if side % STRIDES[-1] or side < 2 * STRIDES[-1]:
        raise UserError(f"--crop-size {side}: must be 64 or more, and a multiple of 32")
    for step in steps:
        step["area"] = side**2 / math.prod(step["scale"])


def _scaled(value: Any, ratios: Sequence[float]) -> Any:
    if not isinstance(value, list | tuple):
        return value
    if len(value) == 2 and all(isinstance(side, int) for side in value):
        return tuple(max(1, round(side * ratio)) for side, ratio in zip(value, ratios, strict=True))
    return type(value)(_scaled(item, ratios) for item in value)


def typical_size(dataset: Any) -> Size | None:
    """Returns the size of the image of median area, in a sample of the data set."""
    while not hasattr(dataset, "get_data_info") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    sizes = []
    for index in range(0, len(dataset), len(dataset) // SAMPLED_IMAGES + 1):
        record = dataset.get_data_info(index) if hasattr(dataset, "get_data_info") else {}
        if "width" in record:
            sizes.append((int(record["width"]), int(record["height"])))
        elif (path := Path(record.get("img_path") or "")).suffix.lower() in IMAGE_SUFFIXES:
            with suppress(UserError):  # the checks or the loader report an unreadable image
                sizes.append(read_header(path).displayed)
    return median_size(sizes)


def median_size(sizes: Iterable[Size]) -> Size | None:
    sizes = sorted(sizes, key=lambda size: (size[0] * size[1], size))
    return sizes[len(sizes) // 2] if sizes else None
