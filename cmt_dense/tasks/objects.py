"""The object detection and instance segmentation tasks."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.structures import InstanceData

from cmt_dense.compat import outside_masks
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.postprocessing import Arrays, Boxes, Instances
from cmt_dense.runs.config_tree import dicts_in, type_name
from cmt_dense.runs.record import RunRecord, Setup
from cmt_dense.structures import (
    COCO_MOST_OBJECTS,
    LEAST_THRESHOLD,
    Detections,
)
from cmt_dense.tasks import anchors
from cmt_dense.tasks.base import Figure, Step, Task
from cmt_dense.tasks.object_limits import (
    has_limit,
    limits_in,
    loosen_nms,
    most_kept,
    queries_of,
    set_max_objects,
)

_GROWTH = 4
_MOST_MASK_PIXELS = 2**31  # mmdet enlarges every object's mask to the image's size
_OBJECTS = {name: {0: "objects"} for name in ("boxes", "scores", "labels")}
_BOX_FIGURES = (
    Figure("coco/bbox_mAP", "box mAP", "COCO box mAP", 3),
    Figure("coco/bbox_mAP_50", "box AP50", "AP50", 3),
    Figure("coco/bbox_mAP_75", "box AP75", digits=3),
)
_MASK_FIGURES = (
    Figure("coco/segm_mAP", "mask mAP", "COCO mask mAP", 3),
    Figure("coco/segm_mAP_50", "mask AP50", "AP50", 3),
)


class Detecting(Boxes, Task[Detections]):
    noun = "detector"
    scope = "mmdet"
    dataset = "cmt_dense.CocoDataset"
    pickler = "mmdet.DumpDetResults"
    metric = "cmt_dense.CocoMetric"
    recipe = "light_det_cmt_n_small"
    pretrained_recipe = "light_det_cmt_micro"
    kinds: tuple[str, ...] = ("bbox",)
    headlines = (_MASK_FIGURES, _BOX_FIGURES)
    outputs = _OBJECTS
    unit = "objects"

    def claims(self, cfg: Config, model: Any) -> bool:
        return True

    def restore(self, setup: Setup, record: RunRecord) -> None:
        anchors.use_anchors(setup, record.fitted_anchors)
        if record.nms_iou and loosen_nms(setup.cfg, float(record.nms_iou)):
            setup.record.nms_iou = record.nms_iou

    def predict_all(
        self, cfg: Config, model: Any, predict: Callable[[], list[Detections]], threshold: float
    ) -> list[Detections]:
        usual = most_kept(cfg)
        threshold = max(threshold, LEAST_THRESHOLD)
        tested = (getattr(part, "test_cfg", None) for part in model.modules())
        limits = [
            (stage, key, stage[key])
            for stage, key in limits_in([cfg.model.get("test_cfg"), *tested])
        ]
        found = predict()
        growth = 1
        can_grow = has_limit(cfg) and not queries_of(cfg)
        try:
            # From half the limit on, since the candidates for NMS can run out before it is reached.
            while can_grow and any(
                2 * len(x.confident(threshold)) >= usual * growth for x in found
            ):
                growth *= _GROWTH
                for stage, key, value in limits:
                    stage[key] = growth * value
                found = predict()
        finally:
            for stage, key, value in limits:
                stage[key] = value
        if growth == 1:
            return found
        ranked = (x.confident(0) for x in found)
        return [
            x.only(np.arange(len(x))[: max(usual, len(x.confident(threshold)))]) for x in ranked
        ]

    def predicted_classes(self, cfg: Config, trained_on: Sequence[str]) -> Sequence[str]:
        return ("object",) if type_name(cfg.model) == "RPN" else trained_on

    def set_max_objects(self, cfg: Config, count: int) -> None:
        set_max_objects(cfg, count)

    def flip_tta(self, cfg: Config, steps: list[Step], pack: Step) -> tuple[Step, list[Step]]:
        if "tta_model" not in cfg and any("mask_head" in part for part in dicts_in(cfg.model)):
            raise UserError("--tta: mmdet cannot merge masks across augmentations")
        nms = {"type": "nms", "iou_threshold": 0.5}
        merge = {"nms": nms, "max_per_img": most_kept(cfg)}
        keys = (*pack.get("meta_keys", ()), "flip", "flip_direction")
        return {"type": "DetTTAModel", "tta_cfg": merge}, [{**pack, "meta_keys": keys}]

    def evaluator(self, max_objects: int | None) -> dict[str, Any]:
        counted = {"max_objects": max_objects} if max_objects else {}
        return {"type": self.metric, "metric": list(self.kinds), **counted}

    def show_with(self, runner: Any, hook: Any, folder: Path | None) -> None:
        hook.draw = True
        hook.test_out_dir = folder and str(folder.resolve())

    def read(
        self, sample: Any, size: Size, classes: Sequence[str], model: Any, is_tile: bool
    ) -> Detections:
        if "pred_instances" not in sample:
            raise UserError(f"{type(model).__name__} is set to give panoptic maps, and no objects")
        found = Detections.of(sample.pred_instances, tuple(sample.ori_shape[::-1]), classes)
        return found if found.size == size else found.resized(size)

    def labelled_sample(self, record: dict[str, Any], size: Size) -> Any:
        from mmdet.structures import DetDataSample

        facts = {"img_id": record["img_id"], "img_path": record["img_path"]}
        sample = DetDataSample(metainfo={**facts, "ori_shape": size[::-1]})
        truth = [each for each in record["instances"] if not each["ignore_flag"]]
        sample.gt_instances = InstanceData(
            bboxes=torch.tensor([each["bbox"] for each in truth]).reshape(-1, 4),
            labels=torch.tensor([each["bbox_label"] for each in truth], dtype=torch.long),
        )
        return sample

    def fill(self, sample: Any, found: Detections) -> None:
        fields = {"bboxes": found.boxes, "labels": found.labels, "scores": found.scores}
        if found.mask_scores is not None:
            fields["mask_scores"] = found.mask_scores
        sample.pred_instances = InstanceData(**{k: torch.as_tensor(v) for k, v in fields.items()})
        if found.patches is not None:
            sample.pred_instances.masks = [patch.to_coco(found.size) for patch in found.patches]

    def classes_to_label(self, classes: Sequence[str], form: str) -> list[str]:
        if form == "masks" and "segm" not in self.kinds:
            raise UserError("--format masks: this model finds boxes, and no masks")
        return list(classes)

    def agreement(self, found: Arrays, sample: Any) -> tuple[int, int]:
        expected = sample.pred_instances.numpy()
        agreed = 0
        for row in range(len(expected)):
            twins = np.flatnonzero(
                (found["labels"] == expected.labels[row])
                & (abs(found["scores"] - expected.scores[row]) < 1e-3)
                & (abs(found["boxes"] - expected.bboxes[row]) < 0.5).all(axis=1)
            )
            if len(twins) and "masks" in found:
                mask = expected.masks[row]
                agreed += (found["masks"][twins[0]] != mask).sum() <= 2 + 0.02 * mask.sum()
            else:
                agreed += len(twins) > 0
        # Past the limit, at which PyTorch has stopped here, the file keeps what is sure enough.
        beyond = found["scores"][len(expected) :] >= LEAST_THRESHOLD
        is_cut = len(expected) >= COCO_MOST_OBJECTS
        return agreed, len(expected) + int((~beyond).sum() if is_cut else len(beyond))


class SegmentingInstances(Instances, Detecting):
    recipe = "light_ins_cmt_n_small"
    kinds = ("bbox", "segm")
    pretrained_recipe = "light_ins_cmt_micro"
    outputs = _OBJECTS | {"masks": {0: "objects", 1: "height", 2: "width"}}

    def claims(self, cfg: Config, model: Any) -> bool:
        marks = ("mask_head", "panoptic_head", "loss_mask")
        heads = (part.get(mark) for part in dicts_in(model) for mark in marks)
        return any(heads) or reads_masks(cfg, "train")

    def patch_library(self) -> None:
        outside_masks.install()

    def limit_memory(self, cfg: Config, classes: int, packed: dict[str, Any]) -> None:
        sample = packed["data_samples"]
        height, width = sample.ori_shape
        if (pixels := width * height * most_kept(cfg)) > _MOST_MASK_PIXELS:
            shrink = math.sqrt(_MOST_MASK_PIXELS / 8 / pixels)
            rows = max(1, round(height * shrink))
            columns = max(1, round(width * shrink))
            x, y = sample.scale_factor
            factor = (x * width / columns, y * height / rows)
            sample.set_metainfo({"ori_shape": (rows, columns), "scale_factor": factor})


def reads_masks(cfg: Config, phase: str) -> bool:
    return any(step.get("with_mask") for step in dicts_in(cfg.get(f"{phase}_dataloader")))
