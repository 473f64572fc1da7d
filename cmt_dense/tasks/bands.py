"""Makes a config read a run's bands and intensity range, and sizes its model's input."""

from statistics import fmean
from typing import Any

from mmengine.config import Config

from cmt_dense.data.media.pixels import PixelRule
from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import LOADERS, datasets_in, dicts_in, type_name

_COLOUR_STEPS = (
    *("PhotoMetricDistortion", "YOLOXHSVRandomAug", "ColorJitter", "Lighting", "RandomGrayscale"),
    *("RandAugment", "AutoAugment", "RandomErasing", "CLAHE", "AdjustGamma"),
)
_NEED_RGB = ("Mosaic", "CachedMosaic", "MixUp", "CachedMixUp", "RandomMosaic", "RandomAffine")
_MOST_PADDED = 4  # channels, by OpenCV


def use_pixels(cfg: Config, rule: PixelRule) -> list[str]:
    """Returns the steps of augmentation that had to go."""
    for dataset in datasets_in([cfg.get(loader) for loader in LOADERS]):
        dataset.pop("pixels", None)
        if rule.to_config() and str(dataset.get("type")).startswith("cmt_dense."):
            dataset["pixels"] = rule.to_config()
    if rule.channels == 3:
        return []
    backbone = cfg.model.backbone
    backbone.in_channels = rule.channels
    if type_name(backbone) == "CMT":
        backbone.check_normalization = False  # RGB weights are adapted, to grey's statistics
        if rule.channels > 1 and backbone.get("frozen_stages") == 0:
            backbone.frozen_stages = -1  # an adapted stem has yet to learn how the bands differ
    for preprocessor in filter(
        None, (cfg.model.get("data_preprocessor"), cfg.get("data_preprocessor"))
    ):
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
            dropped += [step for step in part[key] if type_name(step) in _COLOUR_STEPS]
            part[key] = [step for step in part[key] if type_name(step) not in _COLOUR_STEPS]
    return list(dict.fromkeys(map(type_name, dropped)))
