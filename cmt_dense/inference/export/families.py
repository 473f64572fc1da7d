"""Lists the model families that export to ONNX, each with traceable heads and post-processing."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import getmodule
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cmt_dense.errors import UserError
from cmt_dense.inference.export.masks import pasted
from cmt_dense.inference.export.operators import AlignRegions, Suppress, sides
from cmt_dense.models.detection.voting import Detections, voted
from cmt_dense.postprocessing import Arrays


class Frame:
    """An image's sizes, as tensors, so that a trace does not take them for constants."""

    def __init__(self, image: Tensor, resized: Tensor, sure: float) -> None:
        self.sure = sure  # objects of this score are kept beyond the config's limits
        self.shapes = resized.shape[2:], image.shape[:2]
        self.seen = sides(resized)  # (height, width), without the padding
        self.original = torch._shape_as_tensor(image)[:2]

    def clipped(self, boxes: Tensor) -> Tensor:
        return torch.minimum(boxes.clamp(min=0), self.seen.flip(0).repeat(2).float())

    @property
    def to_original(self) -> Tensor:
        return (self.original.float() / self.seen.float()).flip(0).repeat(2)


def nms_obstacle(model: Any) -> str | None:
    kind = model.test_cfg.get("rcnn", model.test_cfg).nms.get("type", "nms")
    return None if kind == "nms" else f"export has plain NMS only, not {kind}"


def one_stage(model: Any, features: Sequence[Tensor], frame: Frame) -> Detections:
    return _best(*_before_nms(model, features, frame), model.test_cfg, frame.sure)


def one_stage_with_voting(model: Any, features: Sequence[Tensor], frame: Frame) -> Detections:
    candidates = _before_nms(model, features, frame)
    kept = _best(*candidates, model.test_cfg, frame.sure)
    return voted(kept, candidates, model.test_cfg), *kept[1:]


def one_stage_with_masks(
    model: Any, features: Sequence[Tensor], frame: Frame
) -> tuple[Tensor, ...]:
    found = one_stage_with_voting(model, features, frame)
    return *found, _masks(model.bbox_head, features, found[0], found[2], frame)


def every_anchor(model: Any, features: Sequence[Tensor], images: Tensor) -> tuple[Tensor, Tensor]:
    """Returns boxes [batch, anchors, 4] and scores [batch, anchors, classes], at a fixed size."""
    head = model.bbox_head
    found = []
    limits = torch.tensor([int(side) for side in images.shape[:1:-1]] * 2).float()
    for level, (logits, deltas) in enumerate(zip(*head(features), strict=True)):
        grid = [int(side) for side in logits.shape[2:]]
        anchors = head.prior_generator.single_level_grid_priors(grid, level, device="cpu")
        count = int(anchors.shape[0])
        deltas = deltas.permute(0, 2, 3, 1).reshape(-1, count, 4)
        boxes = head.bbox_coder.decode(anchors.expand(deltas.shape[0], -1, -1), deltas)
        if head.bbox_coder.clip_border:
            boxes = torch.minimum(boxes.clamp(min=0), limits)
        found.append((boxes, logits.permute(0, 2, 3, 1).reshape(-1, count, head.cls_out_channels)))
    boxes, logits = (torch.cat(column, dim=1) for column in zip(*found, strict=True))
    return boxes, logits.sigmoid()


def anchors_of(found: Arrays, sample: Any) -> Arrays:
    """Returns, for each object that PyTorch kept, the anchor with the closest box and score."""
    kept = sample.pred_instances.numpy()
    boxes = found["boxes"]
    scores = found["scores"]
    rows = [
        (abs(boxes - box).max(axis=1) + 100 * abs(scores[:, label] - score)).argmin()
        for box, score, label in zip(kept.bboxes, kept.scores, kept.labels, strict=True)
    ]
    return {"boxes": boxes[rows], "scores": scores[rows, kept.labels], "labels": kept.labels}


def two_stage(model: Any, features: Sequence[Tensor], frame: Frame) -> tuple[Tensor, ...]:
    boxes, scores, _, levels = _candidates(model.rpn_head, features, frame)
    proposals = _best(boxes, scores, levels, model.test_cfg.rpn)[0]
    boxes, scores, labels = _refined(model.roi_head, features, proposals, frame)
    found = _best(boxes * frame.to_original, scores, labels, model.test_cfg.rcnn, frame.sure)
    if not model.roi_head.with_mask:
        return found
    return *found, _masks(model.roi_head, features, found[0], found[2], frame)


def _before_nms(model: Any, features: Sequence[Tensor], frame: Frame) -> Detections:
    boxes, scores, labels, _ = _candidates(model.bbox_head, features, frame, frame.sure)
    return boxes * frame.to_original, scores, labels


def _candidates(
    head: Any, features: Sequence[Tensor], frame: Frame, sure: float = math.inf
) -> list[Tensor]:
    """Returns the decoded boxes, scores, labels and levels of each level's best anchors."""
    found = []
    classes = head.cls_out_channels
    for level, (logits, deltas) in enumerate(zip(*head(features), strict=True)):
        anchors = head.prior_generator.single_level_grid_priors(
            logits.shape[2:], level, device="cpu"
        )
        logits, deltas = (each.permute(0, 2, 3, 1).flatten() for each in (logits, deltas))
        count: Any = torch._shape_as_tensor(logits)[0].clamp(max=head.test_cfg.nms_pre)
        logits, places = logits.topk(count.maximum((logits.sigmoid() >= sure).sum()))
        rows = places // classes
        labels = places % classes
        boxes = _decoded(head.bbox_coder, anchors[rows], deltas.view(-1, 4)[rows], frame)
        found.append((boxes, logits.sigmoid(), labels, torch.full_like(labels, level)))
    return [torch.cat(column) for column in zip(*found, strict=True)]


def _decoded(coder: Any, priors: Tensor, deltas: Tensor, frame: Frame) -> Tensor:
    boxes = coder.decode(priors[None], deltas[None])[0]
    return frame.clipped(boxes) if coder.clip_border else boxes


def _best(
    boxes: Tensor, scores: Tensor, groups: Tensor, cfg: Any, sure: float = math.inf
) -> Detections:
    """Applies NMS within each group, and returns the boxes, scores and groups that it keeps."""
    if (least := cfg.get("min_bbox_size", -1)) >= 0:
        scores = torch.where((boxes[:, 2:] - boxes[:, :2]).amin(dim=1) > least, scores, -1.0)
    apart = boxes + (groups * (boxes.max() + 1))[:, None]
    most = (scores >= sure).sum().clamp(min=cfg.max_per_img).reshape(1)
    kept = Suppress.apply(apart, scores, most, cfg.nms.iou_threshold, cfg.get("score_thr", 0))
    kept = kept[: (scores[kept] >= sure).sum().clamp(min=cfg.max_per_img)]
    return boxes[kept], scores[kept], groups[kept]


def _refined(
    roi_head: Any, features: Sequence[Tensor], proposals: Tensor, frame: Frame
) -> Detections:
    """Runs the box head, and returns a box, a score and a label for each proposal and class."""
    head = roi_head.bbox_head
    classes = roi_head.bbox_head.num_classes
    logits, deltas = head(_regions(roi_head.bbox_roi_extractor, features, proposals))
    deltas = deltas.repeat(1, classes) if head.reg_class_agnostic else deltas
    priors = proposals.repeat(1, classes).view(-1, 4)
    boxes = _decoded(head.bbox_coder, priors, deltas.reshape(-1, 4), frame)
    scores = logits.softmax(dim=1)[:, :-1]
    return boxes, scores.flatten(), torch.arange(classes).expand_as(scores).flatten()


def _regions(extractor: Any, features: Sequence[Tensor], boxes: Tensor) -> Tensor:
    levels = extractor.map_roi_levels(F.pad(boxes, (1, 0)), extractor.num_inputs)
    regions = []
    order = []
    for level, layer in enumerate(extractor.roi_layers):
        rows = (levels == level).nonzero()[:, 0]
        options = *layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned
        regions.append(AlignRegions.apply(features[level], boxes[rows], rows * 0, *options))
        order.append(rows)
    return torch.cat(regions)[torch.cat(order).argsort()]


def _masks(
    roi_head: Any, features: Sequence[Tensor], boxes: Tensor, labels: Tensor, frame: Frame
) -> Tensor:
    # A dummy object keeps the operators from getting an empty batch.
    boxes = torch.cat([boxes, torch.tensor([[0.0, 0, 1, 1]])])
    labels = torch.cat([labels, torch.tensor([0])]) * int(not roi_head.mask_head.class_agnostic)
    regions = _regions(roi_head.mask_roi_extractor, features, boxes / frame.to_original)
    logits = roi_head.mask_head(regions)
    chances = logits[torch.arange(logits.shape[0]), labels].sigmoid()
    return pasted(chances[:-1], boxes[:-1], frame.original, roi_head.test_cfg.mask_thr_binary)


class PortableForm(NamedTuple):
    outputs: tuple[str, ...]
    answer: Callable[[Any, Any, Tensor], tuple[Tensor, ...]]  # takes the model, features and images
    # Converts one image's outputs to the task's form, given PyTorch's prediction, for the check.
    comparable: Callable[[Arrays, Any], Arrays] = lambda found, sample: found
    is_cropped: bool = False  # its pipeline ends in a crop, which then sets the size of the input


class Family(NamedTuple):
    title: str
    parts: Mapping[str, str]  # the classes that each of these modules may have, as a pattern
    answer: Callable[[Any, Any, Frame], tuple[Tensor, ...]]  # in the order of the task's `outputs`
    obstacle: Callable[[Any], str | None] = lambda model: None
    portable: PortableForm | None = None


def _labels(model: Any, features: Any, frame: Frame) -> tuple[Tensor]:
    # Like mmseg, this resizes to the model's input size first, and then to the image's.
    return (_label_maps(model.decode_head, features, frame.shapes)[0],)


def _portable_labels(model: Any, features: Any, images: Tensor) -> tuple[Tensor]:
    return (_label_maps(model.decode_head, features, [images.shape[2:]]).int(),)


def _label_maps(head: Any, features: Any, shapes: Iterable[Any]) -> Tensor:
    logits = head(features)
    logits = logits[0] if isinstance(logits, tuple) else logits  # the others only train
    for shape in shapes:
        logits = F.interpolate(logits, shape, mode="bilinear", align_corners=head.align_corners)
    if head.out_channels == 1:
        return (logits[:, 0].sigmoid() > head.threshold).long()
    return logits.argmax(dim=1)


def _labels_obstacle(model: Any) -> str | None:
    if not hasattr(model.decode_head, "conv_seg"):
        return f"ONNX export cannot take its {describe_part(model, 'decode_head')}"
    if (model.test_cfg or {}).get("mode") == "slide":
        return "export cannot slide windows. Pass --cfg-options model.test_cfg.mode=whole"
    return None


def _scores(model: Any, features: Any, frame: Frame) -> tuple[Tensor]:
    return (_portable_scores(model, features)[0][0],)


def _portable_scores(model: Any, features: Any, *_: Tensor) -> tuple[Tensor]:
    return (model.head(features).softmax(dim=1),)


_R_CNN = {
    "rpn_head": "RPNHead",
    "roi_head": "StandardRoIHead",
    "roi_head.bbox_roi_extractor": "(Single|Float32)RoIExtractor",
    "roi_head.mask_roi_extractor": "(Single|Float32)RoIExtractor",
    "roi_head.bbox_head": r"\w*BBoxHead",
    "roi_head.bbox_head.loss_cls": "(?!Seesaw).*",  # that one adds outputs
    "roi_head.shared_head": "",
}
_ANCHORS = PortableForm(("boxes", "scores"), every_anchor, anchors_of)
_LABELS = PortableForm(("labels",), _portable_labels)
_SCORES = PortableForm(("scores",), _portable_scores, is_cropped=True)
# Each key begins with the name of the model's class.
FAMILIES = {
    "RetinaNet": Family(
        "RetinaNet", {"bbox_head": "RetinaHead"}, one_stage, nms_obstacle, _ANCHORS
    ),
    "RTMDet": Family(
        "RTMDet for boxes", {"bbox_head": "RTMDetSepBNHead"}, one_stage, nms_obstacle, _ANCHORS
    ),
    "RTMDet light": Family(
        "our light detector",
        {"bbox_head": "LightHead"},
        one_stage_with_voting,
        nms_obstacle,
        _ANCHORS,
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
    kin = [family for key, family in FAMILIES.items() if key.split()[0] == kind]
    odd = [_first_odd_part(model, family) for family in kin]
    if None not in odd:
        heads = (
            name
            for name, part in model.named_children()
            if "head" in name and type(part).__name__ != _R_CNN.get(name)
        )
        parts = odd[:1] or [describe_part(model, name) for name in heads] or ["post-processing"]
        titles = ", ".join(each.title for each in FAMILIES.values())
        raise UserError(
            f"{source}: ONNX export cannot take this {kind}'s {' and '.join(map(str, parts))}. "
            f"It takes {titles}. A .safetensors file takes this model"
        )
    family = kin[odd.index(None)]
    if reason := family.obstacle(model):
        raise UserError(f"{source}: {reason}")
    return family


def describe_part(model: Any, name: str) -> str:
    part = model.get_submodule(name)
    stages = part if isinstance(part, torch.nn.ModuleList | torch.nn.Sequential) else [part]
    return f"{name} ({', '.join(type(each).__name__ for each in stages)})"


def _first_odd_part(model: Any, family: Family) -> str | None:
    for name, part in model.named_modules():
        kind = type(part)
        is_compiled = hasattr(getmodule(kind), "ext_module") and kind.__name__ != "RoIAlign"
        if (coder := type(getattr(part, "bbox_coder", None)).__name__).startswith("Legacy"):
            return f"{name}.bbox_coder ({coder})"
        if is_compiled or not re.fullmatch(family.parts.get(name, ".*"), kind.__name__):
            return describe_part(model, name)
    return None


def portable_form_of(model: Any, source: object) -> PortableForm:
    if (family := family_of(model, source)).portable is None:
        raise UserError(
            f"{source}: --portable leaves out NMS, which {family.title} needs before its last "
            "stage. Pass --standard-ops instead"
        )
    return family.portable
