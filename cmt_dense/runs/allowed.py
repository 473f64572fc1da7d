"""Lists what the config in a model file, which may be a stranger's, can hold.

It may have only listed values (`first_unlisted`), within size limits (`first_excess`). No listed
class opens a file or a URL unless a setting names one.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from cmt_dense.runs.config_tree import dicts_in, leaves_in, settings_in

_BACKBONES = """
    cmt_dense.CMT CMT cmt_dense.TimmBackbone ResNet ResNetV1c ResNetV1d SwinTransformer
    PyramidVisionTransformerV2
"""
_MODELS = """
    ATSS AutoAssign BoxInst CascadeRCNN CenterNet CondInst ConditionalDETR CrowdDet DABDETR DDOD
    DDQDETR DETR DINO DeformableDETR FCOS FOVEA FSAF FasterRCNN GFL GridRCNN HybridTaskCascade
    Mask2Former MaskFormer MaskRCNN MaskScoringRCNN NASFCOS PAA PointRend QueryInst RPN RTMDet
    RepPointsDetector RetinaNet SCNet SOLO SOLOv2 SingleStageDetector SparseRCNN TOOD VFNet YOLACT
    YOLOF YOLOV3 YOLOX
    CascadeEncoderDecoder EncoderDecoder ImageClassifier
"""
_NECKS = """
    cmt_dense.SumNeck BFP CSPNeXtPAFPN CTResNetNeck ChannelMapper DilatedEncoder DyHead FPG FPN
    FPN_CARAFE GlobalAveragePooling HRFPN ICNeck JPU MSDeformAttnPixelDecoder NASFCOS_FPN NASFPN
    PAFPN PixelDecoder SSDNeck TransformerEncoderPixelDecoder YOLOV3Neck YOLOXPAFPN
"""
_DENSE_HEADS = """
    cmt_dense.LightHead cmt_dense.LightMaskHead ATSSHead AutoAssignHead BoxInstBboxHead
    BoxInstMaskHead CascadeRPNHead CenterNetHead CenterNetUpdateHead CondInstBboxHead
    CondInstMaskHead ConditionalDETRHead DABDETRHead DDODHead DDQDETRHead DETRHead DINOHead
    DecoupledSOLOHead DecoupledSOLOLightHead DeformableDETRHead EmbeddingRPNHead FCOSHead FSAFHead
    FoveaHead FreeAnchorRetinaHead GARPNHead GARetinaHead GFLHead LADHead LDHead Mask2FormerHead
    MaskFormerFusionHead MaskFormerHead NASFCOSHead PAAHead PISARetinaHead PISASSDHead RPNHead
    RTMDetInsSepBNHead RTMDetSepBNHead RepPointsHead RetinaHead RetinaSepBNHead SABLRetinaHead
    SOLOHead SOLOV2Head SSDHead StageCascadeRPNHead TOODHead VFNetHead YOLACTHead YOLACTProtonet
    YOLOFHead YOLOV3Head YOLOXHead
"""
_REGION_HEADS = """
    cmt_dense.Float32RoIExtractor BBoxHead CascadeRoIHead CoarseMaskHead ConvFCBBoxHead DIIHead
    DeformRoIPoolPack DoubleConvFCBBoxHead DoubleHeadRoIHead DynamicMaskHead DynamicRoIHead
    FCNMaskHead FeatureRelayHead FusedSemanticHead GenericRoIExtractor GlobalContextHead GridHead
    GridRoIHead HTCMaskHead HybridTaskCascadeRoIHead MaskIoUHead MaskPointHead MaskScoringRoIHead
    ModulatedDeformRoIPoolPack MultiInstanceBBoxHead MultiInstanceRoIHead PISARoIHead
    PointRendRoIHead RoIAlign SABLHead SCNetBBoxHead SCNetMaskHead SCNetRoIHead SCNetSemanticHead
    Shared2FCBBoxHead Shared4Conv1FCBBoxHead SimpleRoIAlign SingleRoIExtractor SparseRoIHead
    StandardRoIHead
"""
_OTHER_HEADS = """
    cmt_dense.TransposedConvHead TransposedConvHead cmt_dense.DilatedConvHead DilatedConvHead
    cmt_dense.LightSegHead ANNHead APCHead ASPPHead CCHead DAHead DMHead DNLHead
    DepthwiseSeparableASPPHead DepthwiseSeparableFCNHead EMAHead EncHead FCNHead FPNHead GCHead
    ISAHead IterativeDecodeHead KernelUpdateHead LRASPPHead LightHamHead NLHead OCRHead PSAHead
    PSPHead PointHead SegformerHead UPerHead
    cmt_dense.CMTHead LinearClsHead
"""
_LAYERS = """
    BN GELU GN LN LeakyReLU PReLU ReLU ReLU6 SiLU Swish SyncBN
    Conv2d ConvModule ConvWS DCN DCNv2 DynamicConv GeneralizedAttention KernelUpdator NormedConv2d
    NormedLinear
    carafe conv deconv dilation interpolation_conv last_conv offset
"""
_BOX_PARTS = """
    AnchorGenerator LegacyAnchorGenerator LegacySSDAnchorGenerator MlvlPointGenerator
    SSDAnchorGenerator YOLOAnchorGenerator nms soft_nms
    BucketingBBoxCoder DeltaXYWHBBoxCoder DistancePointBBoxCoder LegacyDeltaXYWHBBoxCoder
    TBLRBBoxCoder YOLOBBoxCoder
    ATSSAssigner ApproxMaxIoUAssigner BboxOverlaps2D CenterRegionAssigner DynamicSoftLabelAssigner
    GridAssigner HungarianAssigner MaxIoUAssigner MultiInstanceAssigner PointAssigner
    RegionAssigner SimOTAAssigner TaskAlignedAssigner UniformAssigner
    CombinedSampler InstanceBalancedPosSampler IoUBalancedNegSampler MaskPseudoSampler
    MultiInsRandomSampler OHEMPixelSampler OHEMSampler PseudoSampler RandomSampler ScoreHLRSampler
    BBoxL1Cost ClassificationCost CrossEntropyLossCost DiceCost FocalLossCost IoUCost
"""
_LOSSES = """
    cmt_dense.BalancedLoss cmt_dense.ChunkedFocalLoss BalancedL1Loss BoundedIoULoss CIoULoss
    CrossEntropyLoss DIoULoss DiceLoss DistributionFocalLoss FocalLoss GHMC GHMR GIoULoss
    GaussianFocalLoss IoULoss KnowledgeDistillationKLDivLoss L1Loss LabelSmoothLoss LovaszLoss
    MSELoss QualityFocalLoss SeesawLoss SmoothL1Loss VarifocalLoss
"""
_PREPROCESSING = """
    BatchFixedSizePad BatchResize BatchSyncRandomResize BoxInstDataPreprocessor
    ClsDataPreprocessor CutMix DetDataPreprocessor Mixup SegDataPreProcessor
    cmt_dense.LoadMask CenterCrop LoadAnnotations LoadImageFromFile LoadPanopticAnnotations
    PackDetInputs PackInputs PackSegInputs Pad RandomCenterCropPad Resize ResizeEdge
    ResizeToMultiple
"""
_PARTS = (_BACKBONES, _MODELS, _NECKS, _DENSE_HEADS, _REGION_HEADS, _OTHER_HEADS, _LAYERS)
TYPES = frozenset(" ".join([*_PARTS, _BOX_PARTS, _LOSSES, _PREPROCESSING]).split())
_SCOPES = ("mmdet", "mmseg", "mmpretrain")
# The strings allowed under each key. OpenMMLab never imports, evaluates or opens these.
_WORDS = {
    "_scope_": "|".join(_SCOPES),
    "add_extra_convs": "on_input|on_lateral|on_output",
    "aggregation": "concat|sum",
    "anchor_type": "anchor_based|anchor_free",
    "arch": "n|micro|ti|xs|s|b",
    "attention_type": "[01]{4}",
    "backend": "cv2|pillow",
    "bias_resize": "grid|flat",
    "box_format": "xywh|xyxy",
    "edge": "short|long|width|height",
    "ffn": "irffn|no_shortcut|plain",
    "fusion_types": "channel_add|channel_mul",
    "imdecode_backend": "cv2|pillow",
    "input_transform": "multiple_select|resize_concat",
    "interpolation": "nearest|bilinear|bicubic|area|lanczos",
    "iou_mode": "iou|giou",
    "kernel": "gaussian|linear",
    "loss_name": r"loss_[a-z0-9_]+",
    "meta_keys": r"[a-z_]+",
    "method": "naive|linear|gaussian",
    "mode": "whole|slide|original|classy_vision|log|linear|square|nearest|bilinear|"
    "embedded_gaussian|dot_product",
    "model_name": r"\w+(\.\w+)?",  # a name in timm's own list, never a path or a URL
    "order": "act|conv|norm",
    "paths": "bu",
    "pooling_type": "att|avg",
    "psa_type": "collect|distribute|bi-direction",
    "query_scale_type": "cond_elewise|cond_scalar|fix_elewise",
    "reduction": "none|mean|sum",
    "refine_type": "conv|non_local",
    "stem": "conv|patch",
    "style": "pytorch|caffe",
    "test_pad_mode": "logical_or|size_divisor",
    "transform_method": "minmax|moment|partial_minmax",
    "upsample": "bilinear|transposed",
}

# The largest number that a model file may give, by the first pattern that fits its key.
_LIMITS = {
    r"depths?|(stacked|num)_\w*(convs|layers|blocks|fcs|outs|stages|levels)": 128,
    r"ffn_ratio|mlp_ratio|scales_per_octave|sampling_ratio|scale_factor": 64,
    r"native_size": 1024,
    r"\w*(widths?|channels|dims)|num_queries": 16_384,
    r"scale|crop_size|size|stride|\w*size_divisor|output_size": 32_768,
    r"num_\w+|\w+_size": 131_072,
    r".*": math.inf,
}
_MOST_PARAMETERS = 2_000_000_000


def first_unlisted(node: Any, place: str = "", key: str = "") -> str | None:
    """Describes the first key or value under `node` that a model file may not hold.

    OpenMMLab imports, evaluates or opens some of a config's strings, and which ones depends on the
    part. So every string must be in `TYPES`, or match the pattern for its key in `_WORDS`.
    """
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


def first_excess(node: Mapping[str, Any]) -> str | None:
    """Describes the first setting under `node` that asks for more than a model file may."""
    for place, value in settings_in(node):
        key = place.rpartition(".")[2]
        if value is None:
            continue
        numbers = [number for _, _, number in leaves_in(value) if isinstance(number, int | float)]
        limit = next(most for pattern, most in _LIMITS.items() if re.fullmatch(pattern, key))
        if any(abs(number) > limit for number in numbers):
            return f"{place} is {value!r:.80}, over the limit of {limit:,}"
        is_size = isinstance(value, tuple) and len(value) == len(numbers) == 2
        is_side = isinstance(value, int | float)
        if key == "scale" and not ((is_size or is_side) and min(numbers) > 0):
            return f"{place} is {value!r:.80}, and must be a side or a (width, height) tuple"
    for part in dicts_in(node):
        if "depths" in part and "widths" in part:
            stages = zip(part["depths"], part["widths"], strict=False)
            per_block = 2 + 2 * part.get("ffn_ratio", 4)
            if sum(depth * per_block * width**2 for depth, width in stages) > _MOST_PARAMETERS:
                return f"its backbone is over the limit of {_MOST_PARAMETERS:,} parameters"
    return None


def _is_listed(key: str, value: object) -> bool:
    if not isinstance(value, str):
        return value is None or isinstance(value, int | float)
    if key != "type":
        return key in _WORDS and bool(re.fullmatch(_WORDS[key], value))
    scope, _, name = value.partition(".")
    return value in TYPES or (scope in _SCOPES and name in TYPES and "." not in name)
