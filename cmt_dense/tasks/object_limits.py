"""Reads and lifts the limits by which mmdet's configs drop images and objects."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from mmengine.config import Config
from pycocotools import mask as rle

from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import datasets_in, dicts_in, type_name
from cmt_dense.structures import COCO_MOST_OBJECTS, Record

COCO_METRIC = "cmt_dense.CocoMetric"
_FIELDS = ("max_per_img", "max_per_image")
_QUERIES = ("num_queries", "num_proposals")  # Sparse R-CNN learns its proposals
# The proposals and NMS candidates per object kept, so that earlier stages let a crowd through.
_PROPOSALS = 3
_CANDIDATES = 10

_INHERITED_FILTER = {"filter_empty_gt": True, "min_size": 32}
_ANY_OVERLAP = 1e-3
_OVERLAPPING = 2  # the percentage of the objects that NMS may take for a neighbour's duplicate
_TWICE_LABELLED = 0.95  # the IoU above which two labels mark one object
_LOOSEST_NMS = 0.85
_SAMPLED_IMAGES = 2000


def set_max_objects(cfg: Config, count: int) -> None:
    """Applies --max-objects, to the model and to the metric."""
    if not has_limit(cfg):
        raise UserError("--max-objects needs a detector with max_per_img in its test_cfg")
    if count < 10:
        raise UserError("--max-objects must be 10 or more, since COCO's figures include AR@10")
    if count > (queries := queries_of(cfg) or count):
        raise UserError(f"--max-objects {count}: raise the model's num_queries, {queries}, too")
    keep_up_to(cfg, count)
    for metric in dicts_in([cfg.get("val_evaluator"), cfg.get("test_evaluator")]):
        if metric.get("type") == COCO_METRIC:
            metric["max_objects"] = count


def keep_up_to(cfg: Config, count: int) -> None:
    """Makes the model keep `count` objects, or as many as it has queries."""
    count = min(count, queries_of(cfg) or count)
    testing = cfg.model.get("test_cfg") or {}
    for stage in _final_stages(cfg):
        stage.update({field: count for field in _FIELDS if field in stage})
    for proposals in (testing.get("rpn"), (cfg.model.get("train_cfg") or {}).get("rpn_proposal")):
        if proposals and "max_per_img" in proposals:
            proposals["max_per_img"] = max(proposals["max_per_img"], _PROPOSALS * count)
    for stage in dicts_in([testing, cfg.model.get("train_cfg")]):
        if stage.get("nms_pre", -1) > 0:
            stage["nms_pre"] = max(stage["nms_pre"], _CANDIDATES * count)


def room_for(fullest: int) -> int:
    """Returns a limit that holds this many objects, with room for false ones that score higher."""
    return math.ceil(2 * fullest / COCO_MOST_OBJECTS) * COCO_MOST_OBJECTS


def has_limit(cfg: Config) -> bool:
    return bool(_final_stages(cfg))


def most_kept(cfg: Config) -> int:
    """Returns the most objects that the detector keeps in one image."""
    kept = (stage[field] for stage in _final_stages(cfg) for field in _FIELDS if field in stage)
    return min(kept, default=COCO_MOST_OBJECTS)


def limits_in(test_cfgs: Iterable[Any]) -> list[tuple[Any, str]]:
    """Returns each limit on a number of objects once, as its dict and its key."""
    stages = {id(stage): stage for stage in dicts_in(list(test_cfgs))}.values()
    return [
        (stage, key) for stage in stages for key in (*_FIELDS, "nms_pre") if stage.get(key, 0) > 0
    ]


def add_queries(cfg: Config, count: int) -> None:
    for part in dicts_in(cfg.model):
        part.update({field: max(part[field], count) for field in part.keys() & _QUERIES})


def lift_filters(cfg: Config, has_thin: bool) -> None:
    """Lets every image and every object of the training set reach the loss."""
    for dataset in datasets_in(cfg.train_dataloader):
        if dataset.get("filter_cfg") == _INHERITED_FILTER:  # any other is the user's own
            dataset["filter_cfg"] = None
    for step in dicts_in([cfg.train_dataloader, cfg.get("custom_hooks")]):
        if type_name(step) == "FilterAnnotations" and max(step.get("min_gt_bbox_wh", [1])) <= 2:
            step.update(min_gt_bbox_wh=(0, 0), keep_empty=False)
        elif type_name(step) == "RandomCrop":
            step["allow_negative_crop"] = True
            if has_thin:  # a thin mask may vanish in resizing, and would take its box with it
                step["recompute_bbox"] = False
    for part in dicts_in((cfg.model.get("train_cfg") or {}).get("rpn")):
        if part.get("match_low_quality"):
            part["min_pos_iou"] = _ANY_OVERLAP  # every object gets its best anchor


def nms_iou_for(objects: Iterable[Record]) -> float:
    """Returns the least IoU threshold at which NMS keeps nearly all of these objects apart."""
    groups = defaultdict(list)
    for each in (each for each in objects if not each["iscrowd"]):
        groups[each["image_id"], each["category_id"]].append(each["bbox"])
    closest = [np.zeros(1)]
    for boxes in list(groups.values())[:: len(groups) // _SAMPLED_IMAGES + 1]:
        ious = np.asarray(rle.iou(boxes[:_SAMPLED_IMAGES], boxes, [0] * len(boxes)))
        closest.append(np.where(ious < _TWICE_LABELLED, ious, 0).max(axis=1))
    usual = np.percentile(np.concatenate(closest), 100 - _OVERLAPPING)
    return min(float(np.ceil(20 * usual) / 20), _LOOSEST_NMS)


def loosen_nms(cfg: Config, iou: float) -> bool:
    """Raises the IoU threshold of the last NMS to `iou`. Returns whether it was lower."""
    settings = (stage.get("nms") or {} for stage in _final_stages(cfg))
    lower = [each for each in settings if each.get("iou_threshold", 1) < iou]
    for each in lower:
        each["iou_threshold"] = iou
    return bool(lower)


def queries_of(cfg: Config) -> int | None:
    counts = (part[field] for part in dicts_in(cfg.model) for field in part.keys() & _QUERIES)
    return min(counts, default=None)


def _final_stages(cfg: Config) -> list[dict]:
    testing = cfg.model.get("test_cfg") or {}
    stages = (stage for stage in dicts_in(testing) if stage is not testing.get("rpn"))
    return [stage for stage in stages if stage.keys() & _FIELDS]
