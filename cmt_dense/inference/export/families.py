"""The families of models that can be exported, and how each gets from features to its answer."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from cmt_dense.errors import UserError
from cmt_dense.inference.export.detectors import Frame, nms_obstacle, one_stage, two_stage


class Family(NamedTuple):
    title: str
    parts: Mapping[str, str]  # the class that each of these attributes must have
    answer: Callable[[Any, Any, Frame], tuple[Tensor, ...]]  # in the order of the task's `outputs`
    obstacle: Callable[[Any], str | None] = lambda model: None


def _labels(model: Any, features: Any, frame: Frame) -> tuple[Tensor]:
    head = model.decode_head
    logits = head(features)
    for shape in frame.shapes:  # mmseg goes by way of the model's input size too
        logits = F.interpolate(logits, shape, mode="bilinear", align_corners=head.align_corners)
    if head.out_channels == 1:
        return ((logits[0, 0].sigmoid() > head.threshold).long(),)
    return (logits[0].argmax(dim=0),)


def _labels_obstacle(model: Any) -> str | None:
    if not hasattr(model.decode_head, "conv_seg"):
        return f"export cannot take {type(model.decode_head).__name__}"
    if (model.test_cfg or {}).get("mode") == "slide":
        return "export cannot slide windows. Pass --cfg-options model.test_cfg.mode=whole"
    return None


def _scores(model: Any, features: Any, frame: Frame) -> tuple[Tensor]:
    return (model.head(features).softmax(dim=1)[0],)


_R_CNN = {"rpn_head": "RPNHead", "roi_head": "StandardRoIHead"}
# By the name of the model's class.
FAMILIES = {
    "RetinaNet": Family("RetinaNet", {"bbox_head": "RetinaHead"}, one_stage, nms_obstacle),
    "FasterRCNN": Family("Faster R-CNN", _R_CNN, two_stage, nms_obstacle),
    "MaskRCNN": Family("Mask R-CNN", _R_CNN, two_stage, nms_obstacle),
    "EncoderDecoder": Family("segmenters with one head", {}, _labels, _labels_obstacle),
    "ImageClassifier": Family("classifiers", {}, _scores),
}


def family_of(model: Any, source: object) -> Family:
    family = FAMILIES.get(kind := type(model).__name__)
    if not family or any(type(getattr(model, p)).__name__ != n for p, n in family.parts.items()):
        titles = ", ".join(each.title for each in FAMILIES.values())
        raise UserError(f"{source}: ONNX export takes {titles}, and not this {kind}")
    if reason := family.obstacle(model):
        raise UserError(f"{source}: {reason}")
    return family
