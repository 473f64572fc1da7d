"""Builds a config's model with random weights, and puts another backbone under its heads."""

from collections.abc import Sequence
from typing import Any

from mmengine.config import Config

from cmt_dense.errors import UserError
from cmt_dense.tasks.building import build_model, quietly

_HEADS = ("decode_head", "auxiliary_head", "panoptic_head", "rpn_head", "bbox_head", "head")


def build(cfg: Config) -> Any:
    try:
        with quietly():
            return build_model(cfg).eval()
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, AssertionError, ImportError) as error:
        raise UserError(
            f"{cfg.filename}: its model cannot be built: {type(error).__name__}: {error}"
        ) from error


def set_backbone_widths(model: Any, old: Sequence[int], new: Sequence[int]) -> None:
    """Changes the parts of a config's `model` that read the backbone's maps, of widths `old`."""
    necks = [neck for neck in _listed(model.get("neck")) if "in_channels" in neck]
    for reader in necks[:1] or [head for name in _HEADS for head in _listed(model.get(name))]:
        levels, widths = reader.get("in_index"), reader.get("in_channels")
        if isinstance(levels, int):
            reader["in_channels"] = new[levels]
        elif levels is not None:
            reader["in_channels"] = [new[level] for level in levels]
        elif isinstance(widths, int):
            reader["in_channels"] = new[-1] if widths == old[-1] else widths
        elif widths is not None:  # YOLOv3's neck lists them coarsest first
            reader["in_channels"] = list(new if list(widths) == list(old) else new[::-1])
        if reader.get("c1_in_channels"):  # DeepLabV3+
            reader["c1_in_channels"] = new[0]


def _listed(part: Any) -> list[Any]:
    return list(part) if isinstance(part, list | tuple) else [part] if part else []
