"""Keeps a stored config, which may be a stranger's, from running code.

A model file may hold only listed values (`first_unlisted`), within size limits (`first_excess`).
A work directory's config may also name third-party classes, and `vet` checks those names.
"""

import math
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from mmengine.registry import FUNCTIONS
from mmengine.utils import get_object_from_string, import_modules_from_strings

from cmt_dense.console import warn
from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import dicts_in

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
# The strings allowed under each key. OpenMMLab never imports, evaluates or opens these.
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
    "model_name": r"\w+(\.\w+)?",  # a name in timm's own list, never a path or a URL
    "reduction": "none|mean|sum",
    "style": "pytorch|caffe",
    "upsample": "bilinear|transposed",
}

# The largest number that a model file may give, by the first pattern that fits its key.
_LIMITS = {
    r"depths?|(stacked|num)_\w*(convs|layers|blocks|fcs|outs|stages|levels)": 128,
    r"ffn_ratio|mlp_ratio|scales_per_octave|sampling_ratio|scale_factor": 64,
    r"native_size": 1024,
    r"\w*(widths?|channels|dims)|num_queries": 16_384,
    r"scale|crop_size|size|stride|\w*size_divisor|output_size": 32_768,
    r"num_\w*classes": 131_072,
    r".*": math.inf,
}
_MOST_PARAMETERS = 2_000_000_000
_FAMILIAR = {
    "cmt_dense",
    "mmengine",
    "mmcv",
    "mmdet",
    "mmseg",
    "mmpretrain",
    "torch",
    "torchvision",
}
# The keys whose values OpenMMLab looks up in a registry, or else imports.
_BUILT = re.compile(r"type|.+_type|constructor|padding_mode|norm_layer|act|.*(policy|_fn)")
_SCOPE_KEYS = ("default_scope", "_scope_")
# OpenMMLab passes the values of these keys, and the type of an NMS, to eval().
_EVALUATED = {"warp_mode": r"cv2\.MOTION_[A-Z]+", "dtype": r"[\w.]*"}
_NMS = r"nms|soft_nms|nms_match|nms_rotated|nms_quadri"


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
    for place, key, value in _settings(node):
        numbers = [number for _, _, number in _leaves(value) if isinstance(number, int | float)]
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


def _settings(node: Any, place: str = "") -> Iterator[tuple[str, str, Any]]:
    """Yields the place, the key and the value of each setting that holds no further dict."""
    items = node.items() if isinstance(node, Mapping) else enumerate(node)
    for key, value in items:
        inner = f"{place}.{key}".lstrip(".")
        if any(True for _ in dicts_in(value)):
            yield from _settings(value, inner)
        elif value is not None:
            yield inner, str(key), value


def _is_listed(key: str, value: object) -> bool:
    if not isinstance(value, str):
        return value is None or isinstance(value, int | float)
    if key != "type":
        return key in _WORDS and bool(re.fullmatch(_WORDS[key], value))
    scope, _, name = value.partition(".")
    return value in TYPES or (scope in _SCOPES and name in TYPES and "." not in name)


class _Entry(NamedTuple):
    place: str  # as in --cfg-options
    key: str
    value: str


def vet(values: Mapping[str, Any], source: Path) -> list[str]:
    """Checks the names in a stored config before anything is built, and imports what it needs.

    OpenMMLab calls whatever a `type` names, by any import path. Here it must be a class from
    outside Python's standard library, or a name that a library has registered for configs.
    Returns the warnings that were printed about third-party modules.
    """
    return _Vetting(source).run(values)


class _Vetting:
    def __init__(self, source: Path) -> None:
        self.source = source
        self.announced: dict[str, str] = {}

    def run(self, values: Mapping[str, Any]) -> list[str]:
        entries = list(_entries(values))
        imported = [
            e for e in entries if e.key in _SCOPE_KEYS or e.place.startswith("custom_imports.")
        ]
        built = [entry for entry in entries if _BUILT.fullmatch(entry.key)]
        for entry in entries:
            is_nms = entry.place.endswith(("nms.type", "nms_cfg.type"))
            allowed = _NMS if is_nms else _EVALUATED.get(entry.key)
            if allowed and not re.fullmatch(allowed, entry.value):
                self._refuse(entry, "OpenMMLab would run it as Python")
        # A word such as "random" is an ordinary value of crop_type.
        paths = [entry for entry in built if entry.key == "type" or "." in entry.value]
        for entry in (*imported, *paths):
            self._require_harmless_path(entry, entry.value)

        for entry in imported:
            self._announce(entry.value)
        try:
            import_modules_from_strings(**values.get("custom_imports") or {"imports": None})
        except (ImportError, TypeError) as error:
            message = f"{self.source}: one of its custom_imports is missing ({error})"
            raise UserError(message) from error
        for entry in paths:
            self._require_class(entry, entry.value)
        return list(self.announced.values())

    def _require_harmless_path(self, entry: _Entry, name: str) -> None:
        package, *rest = name.split(".")
        if package in sys.stdlib_module_names:
            self._refuse(entry, "it is in Python's standard library")
        if any(part.startswith("__") for part in rest):
            self._refuse(entry, "it reaches into Python's internals")

    def _require_class(self, entry: _Entry, name: str) -> None:
        package, _, rest = name.partition(".")
        found = None
        if package.isidentifier() and (package in sys.modules or find_spec(package)):
            self._require_harmless_path(entry, name)
            self._announce(name)
            found = get_object_from_string(name)
        if isinstance(found, type):
            if found.__module__.partition(".")[0] in sys.stdlib_module_names:
                self._refuse(entry, "it is in Python's standard library")
        elif callable(found) and found not in FUNCTIONS.module_dict.values():
            self._refuse(entry, "it is a function, and not a class")
        if found is None and "." in rest:  # a scope, after which mmengine resolves the rest alone
            self._require_class(entry, rest)

    def _announce(self, name: str) -> None:
        package = name.partition(".")[0]
        if package not in _FAMILIAR and name not in self.announced:
            line = f"{self.source} imports {name!r}, which is not part of cmt-dense or OpenMMLab"
            warn(line)
            self.announced[name] = line

    def _refuse(self, entry: _Entry, reason: str) -> NoReturn:
        raise UserError(
            f"{self.source}: refused, because {entry.place!r} is {entry.value!r}: {reason}. It was "
            "not called. If the run is your own, name its .py config and a checkpoint in its place"
        )


def _entries(values: Mapping[str, Any]) -> Iterator[_Entry]:
    return (_Entry(*leaf) for leaf in _leaves(values) if isinstance(leaf[2], str))


def _leaves(node: Any, place: str = "", key: str = "") -> Iterator[tuple[str, str, Any]]:
    """Yields the place, the nearest key and the value of everything that is no dict or list."""
    if isinstance(node, Mapping):
        for name, item in node.items():
            yield from _leaves(item, f"{place}.{name}".lstrip("."), str(name))
    elif isinstance(node, list | tuple):
        for index, item in enumerate(node):
            yield from _leaves(item, f"{place}.{index}", key)
    else:
        yield place, key, node
