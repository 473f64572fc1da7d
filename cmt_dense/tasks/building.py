"""Builds a config's model without a Runner."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope

from cmt_dense.tasks import task_of
from cmt_dense.tasks.wiring import takes_weights


@contextmanager
def in_scope(cfg: Config) -> Iterator[None]:
    """Makes plain type names mean those of the config's own library."""
    scope = cfg.get("default_scope") or task_of(cfg).scope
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
    task_of(cfg).patch_library()
    with in_scope(cfg):
        return revert_sync_batchnorm(MODELS.build(cfg.model))


def forget_pretrained(cfg: Config) -> None:
    backbone = cfg.model.get("backbone", {})
    for part, name in ((cfg.model, "pretrained"), (backbone, "pretrained"), (backbone, "init_cfg")):
        if name in part:
            part[name] = None
    for part in filter(takes_weights, cfg.model.values()):
        part.pop("init_cfg", None)
