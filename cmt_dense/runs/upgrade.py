"""Reads the formats that earlier releases stored."""

import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the small install has no OpenMMLab
    from mmengine.config import Config


CARD_KEY = "cmt_dense"  # in an exported file's metadata


def upgrade(metadata: Mapping[str, str]) -> Mapping[str, str]:
    """Returns an exported file's metadata in today's form.

    The first release's ONNX files have only the plain keys that other programs read. Checkpoints
    and run.json need nothing, since later releases have only added keys that may be missing.
    """
    if CARD_KEY in metadata or not {"task", "classes"} <= metadata.keys():
        return metadata
    card = {
        "format": 1,
        "metainfo": {"classes": json.loads(metadata["classes"])},
        "threshold": metadata.get("threshold"),
        "record": {},
    }
    return {**metadata, CARD_KEY: json.dumps(card)}


def has_stored_features(cfg: "Config") -> bool:
    """Whether it is a pretraining of release 0.1, which only `pretrain --resume` can continue."""
    return cfg.model.get("type") == "cmt_dense.Distiller" and "width" in cfg.model


def planned_steps(cfg: "Config") -> int:
    """Returns the number of steps of a release 0.1 pretraining, whose config counts epochs."""
    batch = cfg.train_dataloader.batch_size * cfg.run_size["processes"]
    return cfg.train_cfg.max_epochs * math.ceil(cfg.run_size["images"] / batch)
