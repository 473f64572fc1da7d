"""Finds the config and the checkpoint that a command's arguments stand for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmt_dense.engine import work_dir
from cmt_dense.engine.config_tree import load_config
from cmt_dense.errors import UserError


def config_and_checkpoint(
    config: str | Path, checkpoint: str | Path | None, overrides: Mapping[str, Any] | None = None
) -> tuple[Config, str]:
    """Either may be a work directory. A checkpoint that lies in one may stand for both."""
    if checkpoint in (None, config) and Path(config).suffix == ".pth":
        config, checkpoint = Path(config).parent, config
        if not (config / work_dir.RUN_FILE).is_file():
            raise UserError(
                f"{checkpoint}: lies in no work directory, so name its config before it"
            )
    cfg = load_config(config, overrides)
    if not cfg.get("test_dataloader"):
        raise UserError(f"{config}: has no test_dataloader")
    if checkpoint is None and (Path(config) / work_dir.RUN_FILE).is_file():
        checkpoint = config
    checkpoint = checkpoint or cfg.get("published_weights")
    if checkpoint is None:
        raise UserError(f"{config}: not a work directory, so a checkpoint must follow it")
    if Path(checkpoint).is_dir():
        checkpoint = work_dir.last_checkpoint(Path(checkpoint))
    return cfg, str(checkpoint)
