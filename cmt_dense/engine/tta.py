"""Turns on test-time augmentation."""

from mmengine.config import Config

from cmt_dense.engine.config_tree import dicts_in, is_classifier, is_semantic, type_name
from cmt_dense.engine.max_objects import most_kept
from cmt_dense.errors import UserError


def enable_tta(cfg: Config) -> None:
    """Without `tta_model` and `tta_pipeline` in the config, merges an image with its mirror."""
    if "tta_model" not in cfg and any("mask_head" in part for part in dicts_in(cfg.model)):
        raise UserError("--tta: mmdet cannot merge masks across augmentations")
    dataset = next(node for node in dicts_in(cfg.test_dataloader) if "pipeline" in node)
    *steps, pack = dataset["pipeline"]
    if is_classifier(cfg):
        tta_model: dict[str, object] = {"type": "AverageClsScoreTTA"}
        last = [pack]
    elif is_semantic(cfg):
        tta_model = {"type": "SegTTAModel"}
        # Predictions are mirrored back, so the labels must be read after the mirroring.
        last = [step for step in steps if type_name(step) in ("LoadAnnotations", "LoadMask")]
        steps = [step for step in steps if step not in last]
        last.append(pack)
    else:
        merge = {"nms": {"type": "nms", "iou_threshold": 0.5}, "max_per_img": most_kept(cfg)}
        tta_model = {"type": "DetTTAModel", "tta_cfg": merge}
        last = [{**pack, "meta_keys": (*pack.get("meta_keys", ()), "flip", "flip_direction")}]

    flips = [{"type": "RandomFlip", "prob": chance} for chance in (1.0, 0.0)]
    augment = {"type": "TestTimeAug", "transforms": [flips, *([step] for step in last)]}
    dataset["pipeline"] = cfg.get("tta_pipeline") or [*steps, augment]
    cfg.model = {**cfg.get("tta_model", tta_model), "module": cfg.model}
