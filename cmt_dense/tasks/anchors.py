"""Checks a detector's image size and anchors against its data's objects, and fits the anchors."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
from mmdet.models.task_modules import AnchorGenerator
from mmengine.config import Config

from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import dicts_in, type_name
from cmt_dense.runs.record import Setup
from cmt_dense.tasks.image_size import resize_step

_MOST_OBJECTS = 5000
_MATCH = 0.35  # the least IoU, at a typical offset, with which an object is learned well
_TINY = 8  # pixels on a side: one cell of the finest level that most detectors use
_COMFORTABLE = 16
_MANY = 0.15  # a share of the objects: twice what the COCO recipes miss on COCO
_WORTH_FITTING = 0.05


def fit_anchors(setup: Setup, sizes: np.ndarray) -> str | None:
    """Refits anchors that miss objects, and returns a message if it changed them.

    The number of anchors stays the same, and so the model's shape does too.
    """
    if (generator := _generator(setup.cfg)) is None or not len(sizes):
        return None
    before = _missed(generator, sizes)
    if before < _WORTH_FITTING * len(sizes):
        return None
    fitted = _best_fit(generator, sizes)
    after = _missed({**generator, **fitted}, sizes)
    if after >= before:
        return None
    use_anchors(setup, fitted)
    return (
        f"Fitted the anchors to the data: {_settings(fitted)}. They miss {after} of its "
        f"{len(sizes)} objects, where the recipe's missed {before}"
    )


def use_anchors(setup: Setup, fitted: Mapping[str, Any] | None) -> None:
    """Sets fitted anchors in the config and record. Weights work only with their own anchors."""
    if "type" in (fitted or ()):  # they come from a checkpoint, which must not choose what runs
        raise UserError("the checkpoint's fitted_anchors name a type, and not only sizes")
    generator = _generator(setup.cfg)
    if fitted and generator is not None and fitted.keys() <= generator.keys():
        generator.update(fitted)
        setup.record.fitted_anchors = dict(fitted)


def size_warnings(cfg: Config, sizes: np.ndarray) -> list[str]:
    warnings = []
    sides = np.sqrt(sizes.prod(axis=1))
    resize = resize_step(cfg)
    if (tiny := int((sides < _TINY).sum())) > _MANY * len(sizes):
        growth = _COMFORTABLE / np.percentile(sides, 100 * _MANY)
        larger = (
            [32 * int(np.ceil(side * growth / 32)) for side in resize["scale"]] if resize else []
        )
        warnings.append(
            f"{tiny} of {len(sizes)} objects are under {_TINY} pixels across at the size that the "
            "model sees, which is too small to find. "
            + ("Pass --image-size {} {}, or --tile".format(*larger) if larger else "Pass --tile")
            + " to learn from windows of the images"
        )
    generator = _generator(cfg)
    if generator is not None and (missed := _missed(generator, sizes)) > _MANY * len(sizes):
        fitted = _best_fit(generator, sizes)
        after = _missed({**generator, **fitted}, sizes)
        remedy = f"Change --image-size: the median object is {np.median(sides):.0f} pixels across"
        if after < 0.8 * missed:
            remedy = (
                f"With {_settings(fitted)} in the anchor_generator they would miss {after}. "
                "To have that set, pass --cfg-options fit_anchors=True"
            )
        warnings.append(f"The anchors miss {missed} of {len(sizes)} objects. {remedy}")
    return warnings


def _generator(cfg: Config) -> Any:
    """Returns the config of the model's one anchor generator, if anchors are matched by IoU.

    Otherwise it returns None: anchors that are matched another way need not resemble the objects.
    """
    assigners = {type_name(part) for part in dicts_in(cfg.model.get("train_cfg"))}
    generators = [part for part in dicts_in(cfg.model) if type_name(part) == "AnchorGenerator"]
    return generators[0] if len(generators) == 1 and "MaxIoUAssigner" in assigners else None


def _overlaps(generator: Mapping[str, Any], sizes: np.ndarray) -> np.ndarray:
    """Returns each object's best IoU with an anchor that is a quarter of its stride off centre."""
    anchors = AnchorGenerator(
        **{k: v for k, v in generator.items() if k not in ("type", "_scope_")}
    )
    best = np.zeros(len(sizes))
    for boxes, stride in zip(anchors.base_anchors, anchors.strides, strict=True):
        for shape in (boxes[:, 2:] - boxes[:, :2]).numpy():
            reach = (sizes + shape) / 2 - np.array(stride) / 4
            shared = np.minimum(np.minimum(sizes, shape), reach).clip(0)
            area = shared[:, 0] * shared[:, 1]
            best = np.maximum(best, area / (sizes[:, 0] * sizes[:, 1] + shape.prod() - area))
    return best


def _missed(generator: Mapping[str, Any], sizes: np.ndarray) -> int:
    return int((_overlaps(generator, sizes) < _MATCH).sum())


def _best_fit(generator: Mapping[str, Any], sizes: np.ndarray) -> dict[str, Any]:
    sizes = sizes[:: -(-len(sizes) // _MOST_OBJECTS)]
    shapes = sizes[:, 1] / sizes[:, 0]
    count = len(generator["ratios"])
    spreads = (
        [np.linspace(edge, 100 - edge, count) for edge in (5, 17, 30)] if count > 1 else [[50]]
    )
    # An anchor for a thin object must be less thin, or it falls between the cells.
    ratios = [np.percentile(shapes, spread) ** power for spread in spreads for power in (1, 0.7)]
    ratios.append(generator["ratios"])
    field = "scales" if generator.get("scales") else "octave_base_scale"

    def rounded(values: Any) -> Any:
        return np.vectorize(lambda value: float(f"{value:.3g}"))(values).tolist()

    candidates = [
        {field: rounded(np.multiply(generator[field], 2 ** (step / 3))), "ratios": rounded(choice)}
        for step, choice in product(range(-12, 10), ratios)
    ]

    def merit(candidate: Mapping[str, Any]) -> float:
        overlaps = _overlaps({**generator, **candidate}, sizes)
        return overlaps.mean() + (overlaps >= _MATCH).mean()

    return max(candidates, key=merit)


def _settings(fitted: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in fitted.items())
