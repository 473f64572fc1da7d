"""The families of models that can be exported, and how each gets from features to its answer."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from cmt_dense.errors import UserError
from cmt_dense.inference.export.detectors import (
    Frame,
    anchors_of,
    every_anchor,
    nms_obstacle,
    one_stage,
    one_stage_with_masks,
    two_stage,
)
from cmt_dense.tasks.base import Arrays


class PortableForm(NamedTuple):
    outputs: tuple[str, ...]
    answer: Callable[[Any, Any, Tensor], tuple[Tensor, ...]]  # of the model, features and images
    # One image's outputs as the task's own, given PyTorch's prediction. Only the check needs it.
    comparable: Callable[[Arrays, Any], Arrays] = lambda found, sample: found


class Family(NamedTuple):
    title: str
    parts: Mapping[str, str]  # the class that each of these attributes must have
    answer: Callable[[Any, Any, Frame], tuple[Tensor, ...]]  # in the order of the task's `outputs`
    obstacle: Callable[[Any], str | None] = lambda model: None
    portable: PortableForm | None = None


def _labels(model: Any, features: Any, frame: Frame) -> tuple[Tensor]:
    # mmseg goes by way of the model's input size too.
    return (_label_maps(model.decode_head, features, frame.shapes)[0],)


def _portable_labels(model: Any, features: Any, images: Tensor) -> tuple[Tensor]:
    return (_label_maps(model.decode_head, features, [images.shape[2:]]).int(),)


def _label_maps(head: Any, features: Any, shapes: Iterable[Any]) -> Tensor:
    logits = head(features)
    for shape in shapes:
        logits = F.interpolate(logits, shape, mode="bilinear", align_corners=head.align_corners)
    if head.out_channels == 1:
        return (logits[:, 0].sigmoid() > head.threshold).long()
    return logits.argmax(dim=1)


def _labels_obstacle(model: Any) -> str | None:
    if not hasattr(model.decode_head, "conv_seg"):
        return f"export cannot take {type(model.decode_head).__name__}"
    if (model.test_cfg or {}).get("mode") == "slide":
        return "export cannot slide windows. Pass --cfg-options model.test_cfg.mode=whole"
    return None


def _scores(model: Any, features: Any, frame: Frame) -> tuple[Tensor]:
    return (_portable_scores(model, features)[0][0],)


def _portable_scores(model: Any, features: Any, *_: Tensor) -> tuple[Tensor]:
    return (model.head(features).softmax(dim=1),)


_R_CNN = {"rpn_head": "RPNHead", "roi_head": "StandardRoIHead"}
_ANCHORS = PortableForm(("boxes", "scores"), every_anchor, anchors_of)
_LABELS = PortableForm(("labels",), _portable_labels)
_SCORES = PortableForm(("scores",), _portable_scores)
# Each key begins with the name of the model's class.
FAMILIES = {
    "RetinaNet": Family(
        "RetinaNet", {"bbox_head": "RetinaHead"}, one_stage, nms_obstacle, _ANCHORS
    ),
    "RTMDet": Family("RTMDet", {"bbox_head": "RTMDetSepBNHead"}, one_stage, nms_obstacle, _ANCHORS),
    "RTMDet light": Family(
        "our light detector", {"bbox_head": "LightHead"}, one_stage, nms_obstacle, _ANCHORS
    ),
    "RTMDet with masks": Family(
        "our light model for instances",
        {"bbox_head": "LightMaskHead"},
        one_stage_with_masks,
        nms_obstacle,
    ),
    "FasterRCNN": Family("Faster R-CNN", _R_CNN, two_stage, nms_obstacle),
    "MaskRCNN": Family("Mask R-CNN", _R_CNN, two_stage, nms_obstacle),
    "EncoderDecoder": Family("segmenters with one head", {}, _labels, _labels_obstacle, _LABELS),
    "ImageClassifier": Family("classifiers", {}, _scores, portable=_SCORES),
}


def family_of(model: Any, source: object) -> Family:
    kind = type(model).__name__
    fitting = (
        family
        for key, family in FAMILIES.items()
        if key.split()[0] == kind
        and all(type(getattr(model, part)).__name__ == name for part, name in family.parts.items())
    )
    if (family := next(fitting, None)) is None:
        titles = ", ".join(each.title for each in FAMILIES.values())
        raise UserError(f"{source}: ONNX export takes {titles}, and not this {kind}")
    if reason := family.obstacle(model):
        raise UserError(f"{source}: {reason}")
    return family


def portable_form_of(model: Any, source: object) -> PortableForm:
    if (family := family_of(model, source)).portable is None:
        raise UserError(
            f"{source}: --portable leaves out NMS, which {family.title} needs before its last "
            "stage. Pass --standard-ops instead"
        )
    return family.portable
