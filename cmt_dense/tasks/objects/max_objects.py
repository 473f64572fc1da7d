"""Applies --max-objects, and warns where an image holds more objects than a detector may find."""

import math
from collections import Counter
from typing import Any

from mmengine.config import Config

from cmt_dense.data.checks.objects import COCO_MOST_OBJECTS
from cmt_dense.data.labels.annotations import Record
from cmt_dense.data.labels.objects import CocoFile
from cmt_dense.data.media.header import Size
from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import dicts_in

_FIELDS = ("max_per_img", "max_per_image")
_METRIC = "cmt_dense.CocoMetric"
# For each object kept: a crowd must also get through the stages before the last.
_PROPOSALS, _CANDIDATES = 3, 10


def set_max_objects(cfg: Config, count: int) -> None:
    testing = cfg.model.get("test_cfg") or {}
    if not _final_stages(cfg):
        raise UserError("--max-objects needs a detector with max_per_img in its test_cfg")
    if count < 10:
        raise UserError("--max-objects must be 10 or more, since COCO's figures include AR@10")
    queries = [part["num_queries"] for part in dicts_in(cfg.model) if "num_queries" in part]
    if count > min(queries, default=count):
        raise UserError(
            f"--max-objects {count}: raise the model's num_queries, {min(queries)}, too"
        )
    for stage in _final_stages(cfg):
        stage.update({field: count for field in _FIELDS if field in stage})
    for proposals in (testing.get("rpn"), (cfg.model.get("train_cfg") or {}).get("rpn_proposal")):
        if proposals and "max_per_img" in proposals:
            proposals["max_per_img"] = max(proposals["max_per_img"], _PROPOSALS * count)
    for stage in dicts_in([testing, cfg.model.get("train_cfg")]):
        if stage.get("nms_pre", -1) > 0:
            stage["nms_pre"] = max(stage["nms_pre"], _CANDIDATES * count)
    for metric in dicts_in([cfg.get("val_evaluator"), cfg.get("test_evaluator")]):
        if metric.get("type") == _METRIC:
            metric["max_objects"] = count


def most_kept(cfg: Config) -> int:
    kept = (stage[field] for stage in _final_stages(cfg) for field in _FIELDS if field in stage)
    return min(kept, default=COCO_MOST_OBJECTS)


def count_whole_images(cfg: Config, coco: CocoFile) -> None:
    """With tiles, the model's limit holds for each, and AP must count what they all find."""
    fullest = max(Counter(each["image_id"] for each in coco.annotations).values(), default=1)
    for metric in dicts_in([cfg.get("val_evaluator"), cfg.get("test_evaluator")]):
        if metric.get("type") == _METRIC:
            metric["max_objects"] = max(most_kept(cfg), 10 ** math.ceil(math.log10(10 * fullest)))


def crowd_warning(cfg: Config, phase: str, cocos: list[CocoFile], tile: Size | None) -> str | None:
    def view(annotation: Record) -> tuple[Any, ...]:
        x, y = annotation["bbox"][:2]
        return annotation["image_id"], tile and (x // tile[0], y // tile[1])

    metrics = dicts_in(cfg.get(f"{phase}_evaluator"))
    counted = min(
        (m.get("max_objects", COCO_MOST_OBJECTS) for m in metrics), default=COCO_MOST_OBJECTS
    )
    limit = min(most_kept(cfg), counted)
    counts = [
        count
        for coco in cocos
        for count in Counter(view(a) for a in coco.annotations if not a["iscrowd"]).values()
        if count > limit
    ]
    if not counts:
        return None
    return (
        f"{len(counts)} {'tile' if tile else 'image'}(s) hold more than {limit} objects, and "
        f"up to {max(counts)}. The model keeps {most_kept(cfg)} in each, and COCO's AP counts "
        f"{counted} a class, so the rest score as missed. "
        f"Pass --max-objects {-(-2 * max(counts) // 100) * 100} to raise both"
    )


def _final_stages(cfg: Config) -> list[dict]:
    testing = cfg.model.get("test_cfg") or {}
    stages = (stage for stage in dicts_in(testing) if stage is not testing.get("rpn"))
    return [stage for stage in stages if stage.keys() & _FIELDS]
