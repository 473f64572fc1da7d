"""Fits mmdet's less usual detectors to data that holds only labelled objects."""

from pathlib import Path

from mmengine.config import Config

from cmt_dense.console import warn
from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import LOADERS, dicts_in, type_name


def fit_to_objects(cfg: Config, classes: int, is_training: bool) -> None:
    """Takes out what needs other labels, or raises if the model cannot do without them."""
    name = Path(cfg.filename).name
    steps = list(dicts_in([*map(cfg.get, LOADERS), cfg.get("custom_hooks")]))
    if any(type_name(step) == "LoadProposals" for step in steps):
        raise UserError(f"{name}: needs proposals from another model, which --data cannot give")
    if cfg.model.get("semantic_head"):
        raise UserError(
            f"{name}: its semantic_head needs panoptic labels, which --data cannot give"
        )
    if type_name(cfg.model) == "CrowdDet" and classes > 1:
        raise UserError(f"{name}: CrowdDet finds a single class, and the data has {classes}")
    teacher = cfg.model.get("teacher_bbox_head") or {}
    is_stock_teacher = "openmmlab.com" in str(cfg.model.get("teacher_ckpt"))
    if is_stock_teacher and teacher.get("num_classes", classes) != classes:
        raise UserError(
            f"{name}: its teacher knows other classes than the data's. Train one on this data, and "
            "pass --cfg-options model.teacher_ckpt=FILE"
        )
    if readers := [step for step in steps if _reads_stuff(step)]:
        for step in readers:
            if type_name(step) == "LoadPanopticAnnotations":
                step.clear()
                step.update(type="LoadAnnotations", with_bbox=True, with_mask=True)
            step.pop("with_seg", None)
        if is_training:
            warn(f"{name}: --data has no labels for stuff, so the model learns only the objects")
            _drop_stuff(cfg)


def _reads_stuff(step: dict) -> bool:
    return bool(step.get("with_seg")) or type_name(step) == "LoadPanopticAnnotations"


def _drop_stuff(cfg: Config) -> None:
    for part in list(dicts_in(cfg.model)):
        for key in ("semantic_head", "semantic_roi_extractor", "pad_seg"):
            part.pop(key, None)
        if "num_things_classes" in part:
            part["num_things_classes"] += part.pop("num_stuff_classes", 0)
            part["num_stuff_classes"] = 0
        if "panoptic_on" in part:
            part.update(panoptic_on=False, semantic_on=False, instance_on=True)
