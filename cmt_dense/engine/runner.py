"""mmengine's Runner, with a quieter console, and able to run several CPU processes."""

import logging
import os
import re
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from mmengine import runner
from mmengine.logging import MMLogger
from mmengine.model import MMDistributedDataParallel, is_model_wrapper, revert_sync_batchnorm
from mmengine.visualization import Visualizer
from torch import distributed, nn

from cmt_dense.compat import install_for_mmseg
from cmt_dense.compat.lone_values import tolerate_lone_values
from cmt_dense.engine.config_tree import is_semantic
from cmt_dense.errors import UserError

# Well over a thousand lines that would bury the progress. The log file keeps them.
_FILE_ONLY = re.compile(
    r"Config:\n|\n-+\nSystem environment|Hooks will be executed|paramwise_options|Exp name:"
    r'|Distributed training is not used|"FileClient" will|"HardDiskBackend" is'
    r"|The prefix is not set in metric"
    # The metric has just printed these as tables.
    r"|(Epoch|Iter)\((val|test)\).* (coco/bbox_AR@1:|IoU/)"
)


class Runner(runner.Runner):
    # mmengine keeps loggers and visualizers by name. With a repeated name, a second run in one
    # process would write into the first one's folder.
    def build_visualizer(self, visualizer: dict[str, Any] | None = None) -> Visualizer:
        return super().build_visualizer(visualizer and {**visualizer, "name": uuid4().hex})

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **{"name": uuid4().hex, **kwargs})
        for handler in logger.handlers:
            if not isinstance(handler, logging.FileHandler):
                handler.addFilter(lambda record: not _FILE_ONLY.match(record.getMessage()))
        return logger

    def dump_config(self) -> None:
        """Left to `work_dir.write_run_config`: a refused start must not touch a run's files."""

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        # mmengine's launchers assume CUDA.
        on_cpu = self.launcher == "pytorch" and not torch.cuda.is_available()
        if on_cpu and not distributed.is_initialized():
            distributed.init_process_group("gloo")
        super().setup_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if not self.distributed or torch.cuda.is_available() or is_model_wrapper(model):
            model = super().wrap_model(model_wrapper_cfg, model)
        else:
            model = MMDistributedDataParallel(
                module=revert_sync_batchnorm(model),
                broadcast_buffers=False,
                find_unused_parameters=self.cfg.get("find_unused_parameters", False),
            )
        tolerate_lone_values(model)
        return model


def build_runner(cfg: Any) -> Runner:
    if cfg.get("runner_type", "Runner") != "Runner":
        raise UserError(
            f"{cfg.filename}: runner_type {cfg.runner_type!r} needs OpenMMLab's own scripts"
        )
    if cfg.launcher == "pytorch" and "RANK" not in os.environ:
        raise UserError("--launcher pytorch needs a process that torchrun started")
    try:
        Path(cfg.work_dir).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"{cfg.work_dir}: cannot be the work directory ({error.strerror})"
        ) from error
    if is_semantic(cfg):
        install_for_mmseg()
    return Runner.from_cfg(cfg)
