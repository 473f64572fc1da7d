"""Applies --image-size."""

from collections.abc import Sequence
from typing import Any

from mmengine.config import Config

from cmt_dense.engine.config_tree import LOADERS, dicts_in, is_classifier, is_semantic, type_name
from cmt_dense.errors import UserError

# The (width, height) fields of mmcv's, mmdet's and mmseg's transforms.
_SCALE_FIELDS = ("scale", "scales", "img_scale")
_CROP_FIELDS = ("crop_size", "size")
_LEAST_SIDE = 4  # one cell of CMT's finest map


def resize_step(cfg: Config) -> Any:
    """The step that scales images for evaluation, if the config has one of a fixed size."""
    steps = dicts_in(cfg.get("test_dataloader") or cfg.get("val_dataloader"))
    step = next((s for s in steps if type_name(s) == "Resize" and "scale" in s), None)
    return step if step and isinstance(step["scale"], list | tuple) else None


def image_size_of(cfg: Config) -> tuple[int, ...] | None:
    """What --image-size would have to be to leave the config as it is."""
    if is_classifier(cfg) and (crop := _centre_crop(cfg)) is not None:
        return (crop["crop_size"],) * 2
    return tuple(resize["scale"]) if (resize := resize_step(cfg)) else None


def set_image_size(cfg: Config, size: Sequence[int]) -> None:
    """Makes `size` the test size, and changes every other size of the pipelines in proportion."""
    if min(size) < _LEAST_SIDE:
        raise UserError(f"--image-size {size[0]} {size[1]}: a side must be {_LEAST_SIDE} or more")
    if is_classifier(cfg) and (crop := _centre_crop(cfg)) is not None:
        _set_crop_size(cfg, crop["crop_size"], size)
        return
    if (resize := resize_step(cfg)) is None:
        raise UserError("--image-size needs a test pipeline with Resize(scale=(width, height))")

    old = resize["scale"]
    by_side = [new / before for new, before in zip(size, old, strict=True)]
    ratios = dict.fromkeys(_SCALE_FIELDS + _CROP_FIELDS, by_side)
    roots = [cfg.get(name) for name in (*LOADERS, "tta_pipeline", "custom_hooks")]
    if is_semantic(cfg):
        # mmseg's scales, such as 2048×512, fix the short side alone, and its crops follow that.
        ratios |= dict.fromkeys((*_CROP_FIELDS, "stride"), [min(size) / min(old)] * 2)
        roots += [cfg.model.get("data_preprocessor"), cfg.model.get("test_cfg")]
    for step in dicts_in(cfg.model.get("data_preprocessor")):
        if type_name(step) == "BatchFixedSizePad":  # Mask2Former's, which is (height, width)
            multiple = cfg.model.data_preprocessor.get("pad_size_divisor", 1)  # which pads first
            sides = _scaled(step["size"], by_side[::-1])
            step["size"] = tuple(side + -side % multiple for side in sides)
    # Loaders often share one pipeline, which must change once.
    for step in {id(step): step for step in dicts_in(roots)}.values():
        for field in ratios.keys() & step.keys():
            step[field] = _scaled(step[field], ratios[field])


def _centre_crop(cfg: Config) -> Any:
    steps = dicts_in(cfg.get("test_dataloader") or cfg.get("val_dataloader"))
    crops = (step for step in steps if type_name(step) == "CenterCrop")
    return next((step for step in crops if isinstance(step["crop_size"], int)), None)


def _set_crop_size(cfg: Config, old: int, size: Sequence[int]) -> None:
    if size[0] != size[1]:
        raise UserError(f"--image-size {size[0]} {size[1]}: this classifier takes a square crop")
    steps = dicts_in([cfg.get(name) for name in (*LOADERS, "tta_pipeline")])
    for step in {id(step): step for step in steps}.values():
        for field in step.keys() & {"scale", "crop_size"}:
            if isinstance(step[field], int):
                step[field] = max(1, step[field] * size[0] // old)


def _scaled(value: Any, ratios: Sequence[float]) -> Any:
    if not isinstance(value, list | tuple):
        return value
    if len(value) == 2 and all(isinstance(side, int) for side in value):
        return tuple(max(1, round(side * ratio)) for side, ratio in zip(value, ratios, strict=True))
    return type(value)(_scaled(item, ratios) for item in value)
