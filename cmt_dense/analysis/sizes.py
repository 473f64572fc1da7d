"""The image size that a config's model usually sees, and the windows that it cuts it into."""

from collections.abc import Sequence
from typing import Any

from mmengine.config import Config

from cmt_dense.media.header import Size
from cmt_dense.runs.config_tree import dicts_in, type_name
from cmt_dense.tasks.image_size import resize_step

Region = tuple[int, int, int, int]  # left, top, right, bottom


def usual_size(cfg: Config) -> Size | None:
    steps = dicts_in(cfg.get("test_dataloader") or cfg.get("val_dataloader"))
    if crop := next((s["crop_size"] for s in steps if "CenterCrop" in type_name(s)), None):
        return (crop, crop) if isinstance(crop, int) else (crop[0], crop[1])
    # A segmenter's scale, such as 2048×512, is only a bound. Papers count at the training crop.
    crop = (cfg.model.get("data_preprocessor") or {}).get("size")
    if crop and not _slides(cfg.model.get("test_cfg")):
        return crop[1], crop[0]
    resize = resize_step(cfg)
    return (max(resize["scale"]), min(resize["scale"])) if resize else None


def windows(test_cfg: Any, size: Sequence[int]) -> list[Region]:
    """Returns the regions of an image that a model with this `test_cfg` runs on, as in mmseg."""
    width, height = size
    if not _slides(test_cfg):
        return [(0, 0, width, height)]
    rows, columns = map(_spans, (height, width), test_cfg["crop_size"], test_cfg["stride"])
    return [(left, top, right, bottom) for top, bottom in rows for left, right in columns]


def _slides(test_cfg: Any) -> bool:
    return isinstance(test_cfg, dict) and test_cfg.get("mode") == "slide"


def _spans(length: int, crop: int, stride: int) -> list[tuple[int, int]]:
    last = max(length - crop, 0)
    return [(start, min(start + crop, length)) for start in (*range(0, last, stride), last)]
