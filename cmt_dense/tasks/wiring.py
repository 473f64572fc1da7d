"""Edits a config to fit its data: the data sets, the heads' sizes and the input bands."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

from mmengine.config import Config

from cmt_dense.errors import UserError
from cmt_dense.media.pixels import PixelRule
from cmt_dense.runs.config_tree import LOADERS, datasets_in, dicts_in, listed, type_name

Metainfo = Mapping[str, Any]  # OpenMMLab's description of a data set: `classes`, and more
LABEL_READERS = ("LoadAnnotations", "LoadMask", "LoadPanopticAnnotations")
_HEADS = ("decode_head", "auxiliary_head", "panoptic_head", "rpn_head", "bbox_head", "head")
_PRETRAINED_PARTS = ("SumNeck", "LightHead", "LightMaskHead")
_KEPT_DATASET_FIELDS = ("pipeline", "indices", "test_mode", "_scope_")

COLOUR_STEPS = (
    *("PhotoMetricDistortion", "YOLOXHSVRandomAug", "ColorJitter", "Lighting", "RandomGrayscale"),
    *("RandAugment", "AutoAugment", "RandomErasing", "CLAHE", "AdjustGamma"),
)
_NEED_RGB = ("Mosaic", "CachedMosaic", "MixUp", "CachedMixUp", "RandomMosaic", "RandomAffine")
_MOST_PADDED = 4  # the most channels that OpenCV can pad


def only_dataset(cfg: Config, phase: str) -> Any:
    """Returns the config of a phase's data set, or {} if it has none or several different ones."""
    datasets = datasets_in(cfg.get(f"{phase}_dataloader"))
    return datasets[0] if datasets and all(d == datasets[0] for d in datasets) else {}


def replace_datasets(cfg: Config, phase: str, **fields: Any) -> None:
    """Replaces the settings of a phase's data sets with `fields`. Each keeps its pipeline."""
    if not (datasets := datasets_in(cfg[f"{phase}_dataloader"])):
        raise UserError(f"--data: found no data set that reads files in {cfg.filename}")
    for dataset in datasets:
        kept = {field: dataset[field] for field in _KEPT_DATASET_FIELDS if field in dataset}
        dataset.clear()
        dataset.update(kept, **fields)


def takes_weights(part: Any) -> bool:
    """Whether a neck or a head can start from a detector that `pretrain` wrote."""
    return isinstance(part, Mapping) and type_name(part) in _PRETRAINED_PARTS


def retype(node: Any, names: Collection[str], new: str) -> None:
    for part in dicts_in(node):
        if type_name(part) in names:
            part["type"] = new


def size_heads(cfg: Config, count: int) -> None:
    """Sets the number of classes throughout the model's config to `count`."""
    # Proposals have one class, and a branch for stuff has its own.
    others = [
        part.get(name) for part in dicts_in(cfg.model) for name in ("rpn_head", "semantic_head")
    ]
    kept = set(map(id, dicts_in(others)))
    for part in dicts_in([cfg.model, cfg.get("data_preprocessor")]):
        if id(part) in kept:
            continue
        if "num_things_classes" in part:  # mmdet's MaskFormers
            old = part["num_things_classes"] + part.get("num_stuff_classes", 0)
            if old != count:
                part.update(num_things_classes=count, num_stuff_classes=0)
        elif "num_classes" in part:
            old = part["num_classes"]
            part["num_classes"] = count
            is_decode_head = "channels" in part
            if is_decode_head and old != count:
                part.pop("out_channels", None)
        else:
            continue
        if old == count:
            continue
        for loss in dicts_in(part):
            weights = loss.get("class_weight")
            if isinstance(weights, list | tuple) and len(weights) in (old, old + 1):
                # The old classes' weights mean nothing here. An extra one is for "no object".
                loss["class_weight"] = [1.0] * count + list(weights[old:])


def set_backbone_widths(model: Any, old: Sequence[int], new: Sequence[int]) -> None:
    """Changes the input channels of the neck or heads from the backbone widths `old` to `new`."""
    necks = [neck for neck in listed(model.get("neck")) if "in_channels" in neck]
    heads = [head for name in _HEADS for head in listed(model.get(name))]
    heads = [head.get("kernel_generate_head", head) for head in heads]  # K-Net's
    for reader in necks[:1] or heads:
        levels = reader.get("in_index")
        widths = reader.get("in_channels")
        if isinstance(levels, int):
            reader["in_channels"] = new[levels]
        elif levels is not None:
            reader["in_channels"] = [new[level] for level in levels]
        elif isinstance(widths, int):
            reader["in_channels"] = new[-1] if widths == old[-1] else widths
        elif widths is not None:  # YOLOv3's neck lists them coarsest first
            is_reversed = list(widths) != list(old) and list(widths) == list(old[::-1])
            reader["in_channels"] = type(widths)(new[::-1] if is_reversed else new)
        if reader.get("c1_in_channels"):  # DeepLabV3+
            reader["c1_in_channels"] = new[0]
    if not necks:  # an R-CNN then pools its regions from the backbone's one map
        for part in dicts_in([model.get("roi_head"), model.get("rpn_head")]):
            fields = part.keys() & {"in_channels", "out_channels", "feat_channels"}
            part.update({field: new[-1] for field in fields if part[field] == old[-1]})
    elif passed := _passed_levels(necks[0]):
        if type_name(necks[0]) == "SSDNeck":
            necks[0]["out_channels"] = [*new, *necks[0]["out_channels"][passed:]]
        for head in heads:
            if not isinstance(level := head.get("in_index"), int):
                head["in_channels"] = [*new[:passed], *head["in_channels"][passed:]]
            elif 0 <= level < passed:
                head["in_channels"] = new[level]


def _passed_levels(neck: Any) -> int:
    """Returns how many of the backbone's maps a neck hands on at their own widths."""
    levels = len(listed(neck["in_channels"]))
    counts = {"SumNeck": neck.get("start_level", 0), "SSDNeck": levels, "JPU": levels - 1}
    return counts.get(type_name(neck), 0)


def preprocessors_of(cfg: Config) -> list[Any]:
    """Returns the model's preprocessor, and the top-level one that stands in if it has none."""
    return list(filter(None, (cfg.model.get("data_preprocessor"), cfg.get("data_preprocessor"))))


def use_pixels(cfg: Config, rule: PixelRule) -> list[str]:
    """Adapts a config to the bands of `rule`. Returns the names of the augmentations it removed."""
    for dataset in datasets_in([cfg.get(loader) for loader in LOADERS]):
        dataset.pop("pixels", None)
        if rule.to_config() and str(dataset.get("type")).startswith("cmt_dense."):
            dataset["pixels"] = rule.to_config()
    if rule.channels == 3:
        return []
    backbone = cfg.model.backbone
    backbone.in_channels = rule.channels
    if type_name(backbone) == "CMT":
        backbone.check_normalization = False  # adapted RGB weights use grey's mean and std
        if rule.channels > 1 and backbone.get("frozen_stages") == 0:
            backbone.frozen_stages = -1  # an adapted stem has yet to learn how the bands differ
    for preprocessor in preprocessors_of(cfg):
        preprocessor.update(
            {k: [fmean(preprocessor[k])] for k in ("mean", "std") if preprocessor.get(k)}
        )
        preprocessor.update({k: False for k in ("bgr_to_rgb", "to_rgb") if k in preprocessor})
    return _without_colour(cfg, rule.channels)


def _without_colour(cfg: Config, channels: int) -> list[str]:
    dropped: list[Any] = []
    for part in list(
        dicts_in([*map(cfg.get, LOADERS), cfg.get("tta_pipeline"), cfg.get("custom_hooks")])
    ):
        name = type_name(part)
        needs_rgb = name in _NEED_RGB and not str(part["type"]).startswith("cmt_dense.")
        if needs_rgb or (name == "Pad" and channels > _MOST_PADDED):
            raise UserError(
                f"{cfg.filename}: its step {name} cannot take {channels} bands. Use a _small "
                "config, or pick three with --bands"
            )
        if part.get("backend") == "pillow":
            part["backend"] = "cv2"
        for key in part.keys() & {"pipeline", "switch_pipeline"}:
            dropped += [step for step in part[key] if type_name(step) in COLOUR_STEPS]
            part[key] = [step for step in part[key] if type_name(step) not in COLOUR_STEPS]
    return list(dict.fromkeys(map(type_name, dropped)))
