"""Finds a config's augmentations, and takes out those that its data cannot take."""

import math
from collections.abc import Collection
from typing import Any

from mmengine.config import Config

from cmt_dense.runs.config_tree import dicts_in, type_name
from cmt_dense.tasks.image_size import crop_steps
from cmt_dense.tasks.wiring import COLOUR_STEPS

_RANGES = {"ratio_range": (0.97, 1.03), "crop_ratio_range": (0.94, 1.0)}  # nearly the test size


def augmentations_in(cfg: Config) -> set[str]:
    """Returns what the training pipeline varies, by the names of `invariance.AUGMENTATIONS`."""
    found = set[str]()
    for step in _steps(cfg):
        if type_name(step) == "RandomFlip" and step.get("prob"):
            found.update(_directions(step))
        if _ranges_of(step, cfg):
            found.update(("scale", "position"))
        if type_name(step) in COLOUR_STEPS or step.get("colour"):
            found.add("colour")
    return found


def leave_out(cfg: Config, unsafe: Collection[str]) -> None:
    for step in _steps(cfg):
        if type_name(step) == "RandomFlip" and step.get("prob"):
            _keep_flips(step, [each for each in _directions(step) if each not in unsafe])
        if "scale" in unsafe or "position" in unsafe:
            step.update({name: _RANGES[name] for name in _ranges_of(step, cfg)})
        if "colour" in unsafe and step.get("colour"):
            step["colour"] = 0
        for key in step.keys() & {"pipeline", "switch_pipeline"} if "colour" in unsafe else ():
            step[key] = [each for each in step[key] if type_name(each) not in COLOUR_STEPS]
    for step in crop_steps(cfg) if "position" in unsafe else ():
        # A canvas that holds one whole image.
        step.update(focus=0, area=max(step["scale"]) ** 2 / math.prod(step["scale"]))
        step.update({"prob": 0} if type_name(step) == "Mosaic" else {})


def _steps(cfg: Config) -> list[Any]:
    return list(dicts_in([cfg.get("train_dataloader"), cfg.get("custom_hooks")]))


def _directions(flip: Any) -> list[str]:
    given = flip.get("direction", "horizontal")
    return [given] if isinstance(given, str) else list(given)


def _keep_flips(flip: Any, kept: list[str]) -> None:
    directions = _directions(flip)
    if not kept:
        flip.update(prob=0.0, direction="horizontal")  # later steps may read what it records
    elif isinstance(flip["prob"], list):
        flip.update(prob=[flip["prob"][directions.index(each)] for each in kept], direction=kept)
    elif kept != directions:
        flip.update(prob=min(flip["prob"], len(kept) / (len(kept) + 1)), direction=kept)


def _ranges_of(step: Any, cfg: Config) -> list[str]:
    if type_name(step) == "RandomResizedCrop":
        return ["crop_ratio_range"]
    is_random = type_name(step) == "RandomResize" and step.get("ratio_range")
    return ["ratio_range"] if is_random or any(step is each for each in crop_steps(cfg)) else []
