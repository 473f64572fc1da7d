"""Tells what a config's model does, and builds that model without a Runner."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope

from cmt_dense.compat import install_for_mmseg
from cmt_dense.engine.config_tree import dicts_in, is_classifier, is_semantic
from cmt_dense.engine.training_options import forget_pretrained

__all__ = ["build_model", "in_scope", "is_classifier", "quietly", "task_of"]

_SCOPES = {"classification": "mmpretrain", "semantic": "mmseg"}


def task_of(cfg: Config) -> str:
    """One of "detection", "instance", "semantic" and "classification"."""
    if is_classifier(cfg):
        return "classification"
    if is_semantic(cfg):
        return "semantic"
    has_masks = any(
        part.get("mask_head") or "panoptic_head" in part for part in dicts_in(cfg.model)
    )
    learns_masks = any(step.get("with_mask") for step in dicts_in(cfg.get("train_dataloader")))
    return "instance" if has_masks or learns_masks else "detection"


@contextmanager
def in_scope(cfg: Config) -> Iterator[None]:
    """Makes plain type names mean those of the config's own library."""
    scope = cfg.get("default_scope") or _SCOPES.get(task_of(cfg), "mmdet")
    with DefaultScope.overwrite_default_scope(scope):
        yield


@contextmanager
def quietly(level: int = logging.INFO) -> Iterator[None]:
    """OpenMMLab's remarks on training, and on its deprecations, would bury a command's output."""
    previous = logging.root.manager.disable
    logging.disable(level)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


def build_model(cfg: Config) -> Any:
    """For one device, with its constructors' random weights. Nothing is loaded or fetched."""
    cfg = deepcopy(cfg)
    forget_pretrained(cfg)
    if cfg.get("data_preprocessor") is not None:  # as the Runner does
        cfg.model.setdefault("data_preprocessor", cfg.data_preprocessor)
    if is_semantic(cfg):
        install_for_mmseg()
    with in_scope(cfg):
        return revert_sync_batchnorm(MODELS.build(cfg.model))
