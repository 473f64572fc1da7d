"""Builds a config's model with random weights."""

from typing import Any

from mmengine.config import Config

from cmt_dense.errors import UserError
from cmt_dense.tasks.building import build_model, quietly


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
