"""The fixed list of what a model file may build. Its config may be a stranger's.

OpenMMLab imports, evaluates or opens some of a config's strings, and which ones depends on the
part. So every string must be listed here, under its key. Numbers can ask only for memory and time.
"""

import re
from collections.abc import Mapping
from typing import Any

_BACKBONES = "cmt_dense.CMT CMT cmt_dense.TimmBackbone ResNet ResNetV1c ResNetV1d"
_MODELS = """
    RetinaNet FasterRCNN MaskRCNN CascadeRCNN FCOS ATSS GFL RTMDet DINO Mask2Former
    EncoderDecoder ImageClassifier
"""
_NECKS_AND_HEADS = """
    FPN PAFPN ChannelMapper CSPNeXtPAFPN MSDeformAttnPixelDecoder GlobalAveragePooling
    RetinaHead RPNHead FCOSHead ATSSHead GFLHead RTMDetSepBNHead DINOHead
    cmt_dense.SumNeck cmt_dense.LightHead cmt_dense.LightMaskHead cmt_dense.LightSegHead
    StandardRoIHead CascadeRoIHead Shared2FCBBoxHead FCNMaskHead
    SingleRoIExtractor cmt_dense.Float32RoIExtractor RoIAlign Mask2FormerHead MaskFormerFusionHead
    cmt_dense.TransposedConvHead TransposedConvHead cmt_dense.DilatedConvHead DilatedConvHead
    FCNHead FPNHead PSPHead UPerHead ASPPHead DepthwiseSeparableASPPHead SegformerHead
    cmt_dense.CMTHead LinearClsHead
"""
_LAYERS = "BN SyncBN GN LN ReLU SiLU GELU"
_BOX_PARTS = """
    AnchorGenerator MlvlPointGenerator DeltaXYWHBBoxCoder DistancePointBBoxCoder nms soft_nms
    MaxIoUAssigner ATSSAssigner DynamicSoftLabelAssigner HungarianAssigner
    RandomSampler PseudoSampler MaskPseudoSampler OHEMPixelSampler
    BBoxL1Cost ClassificationCost CrossEntropyLossCost DiceCost FocalLossCost IoUCost
"""
_LOSSES = """
    CrossEntropyLoss FocalLoss QualityFocalLoss DistributionFocalLoss DiceLoss LovaszLoss
    L1Loss SmoothL1Loss IoULoss GIoULoss DIoULoss CIoULoss LabelSmoothLoss
    cmt_dense.BalancedLoss cmt_dense.ChunkedFocalLoss
"""
_PREPROCESSING = """
    DetDataPreprocessor SegDataPreProcessor ClsDataPreprocessor BatchFixedSizePad Mixup CutMix
    LoadImageFromFile LoadAnnotations cmt_dense.LoadMask Resize ResizeEdge CenterCrop Pad
    PackDetInputs PackSegInputs PackInputs
"""
TYPES = frozenset(
    " ".join(
        [_BACKBONES, _MODELS, _NECKS_AND_HEADS, _LAYERS, _BOX_PARTS, _LOSSES, _PREPROCESSING]
    ).split()
)
_SCOPES = ("mmdet", "mmseg", "mmpretrain")
# Plain choices, which their parts only compare.
_WORDS = {
    "_scope_": "|".join(_SCOPES),
    "add_extra_convs": "on_input|on_lateral|on_output",
    "arch": "n|micro|ti|xs|s|b",
    "backend": "cv2|pillow",
    "bias_resize": "grid|flat",
    "box_format": "xywh|xyxy",
    "edge": "short|long|width|height",
    "input_transform": "multiple_select|resize_concat",
    "interpolation": "nearest|bilinear|bicubic|area|lanczos",
    "iou_mode": "iou|giou",
    "loss_name": r"loss_[a-z0-9_]+",
    "meta_keys": r"[a-z_]+",
    "method": "naive|linear|gaussian",
    "mode": "whole|slide|original|classy_vision|log|linear|square|nearest|bilinear",
    "model_name": r"\w+(\.\w+)?",  # in timm's own list, and so no path or URL
    "reduction": "none|mean|sum",
    "style": "pytorch|caffe",
    "upsample": "bilinear|transposed",
}


def first_unlisted(node: Any, place: str = "", key: str = "") -> str | None:
    """Describes the first key or value under `node` that a model file may not hold."""
    if isinstance(node, Mapping):
        # A config's keys are written out as Python, in the work directory of a fine-tuning.
        if odd := [name for name in node if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.A)]:
            return f"{place} has the key {odd[0]!r:.80}"
        found = (
            first_unlisted(item, f"{place}.{name}".lstrip("."), name) for name, item in node.items()
        )
    elif isinstance(node, list | tuple):
        found = (first_unlisted(item, f"{place}.{n}", key) for n, item in enumerate(node))
    else:
        return None if _is_listed(key, node) else f"{place} is {node!r:.80}"
    return next(filter(None, found), None)


def _is_listed(key: str, value: object) -> bool:
    if not isinstance(value, str):
        return value is None or isinstance(value, int | float)
    if key != "type":
        return key in _WORDS and bool(re.fullmatch(_WORDS[key], value))
    scope, _, name = value.partition(".")
    return value in TYPES or (scope in _SCOPES and name in TYPES and "." not in name)
