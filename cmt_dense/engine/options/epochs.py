"""Applies --epochs to the loop and the hooks. `schedule.py` moves the learning rate to match."""

from typing import Any

from mmengine.config import Config

from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import dicts_in, type_name


def set_epochs(cfg: Config, epochs: int) -> None:
    loop = cfg.train_cfg
    counts_steps = "max_epochs" not in loop
    if counts_steps and "max_iters" not in loop:
        raise UserError("--epochs needs max_epochs or max_iters in the config's train_cfg")
    ratio = epochs / loop["max_iters" if counts_steps else "max_epochs"]

    def moved(point: int) -> int:
        return max(1, round(point * ratio))

    checkpoints = cfg.get("default_hooks", {}).get("checkpoint") or {}
    for part, name in ((loop, "val_interval"), (checkpoints, "interval")):
        if part.get(name, 1) > 1 and (counts_steps or part.get("by_epoch", True)):
            part[name] = moved(part[name])
    if loop.get("dynamic_intervals"):
        loop.dynamic_intervals = [tuple(map(moved, change)) for change in loop.dynamic_intervals]
    for hook in dicts_in(cfg.get("custom_hooks")):
        if "switch_epoch" in hook:  # RTMDet's last epochs, without mosaics
            hook["switch_epoch"] = moved(hook["switch_epoch"])
    if counts_steps:
        _count_epochs(cfg, checkpoints)
    cfg.train_cfg.max_epochs = epochs


def _count_epochs(cfg: Config, checkpoints: Any) -> None:
    loop = cfg.train_cfg
    for name in ("max_iters", "by_epoch", "val_begin"):
        loop.pop(name, None)
    loop.type = "EpochBasedTrainLoop"
    checkpoints["by_epoch"] = True
    cfg.log_processor = {**cfg.get("log_processor", {}), "by_epoch": True}
    (cfg.get("default_hooks", {}).get("logger") or {}).pop("log_metric_by_epoch", None)
    sampler = cfg.train_dataloader.get("sampler", {})
    if type_name(sampler) == "InfiniteSampler":
        sampler["type"] = "DefaultSampler"
