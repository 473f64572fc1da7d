"""What a run was trained with, and for how long."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.inference.trained import TrainedModel
from cmt_dense.runs.config_tree import dicts_in, type_name

# Told in a row of their own already, or changed by the data and the length of the run.
_FOLLOWING = ("num_classes", "in_channels", "scale", "crop_size", "lr", "arch", "init_cfg")


def main_settings(trained: TrainedModel) -> dict[str, Any]:
    """A model file knows only its config, variant and image size."""
    cfg, record, size = trained.cfg, trained.setup.record, trained.task.image_size(trained.cfg)
    backbone = cfg.model.get("backbone", {})
    name = backbone.get("arch") or backbone.get("model_name") or type_name(backbone)
    settings = {"config": trained.recipe, "backbone": name}
    settings |= {"image size": size and "{} by {}".format(*size), "tile": record.tile}
    if trained.info.file is not None:
        return settings
    cfg = (trained.info.setup or trained.setup).cfg
    backbone = cfg.model.get("backbone", {})
    starts = [part.get("checkpoint") for part in dicts_in(backbone)]
    if source := backbone.get("pretrained"):
        starts.append("its own weights" if source is True else source)
    optimizer = (cfg.get("optim_wrapper") or {}).get("optimizer", {})
    return settings | {
        "started from": cfg.get("load_from") or next(filter(None, starts), "scratch"),
        "data": record.data and " + ".join(map(str, record.data.paths)),
        "training images": record.run_size and record.run_size["images"],
        "steps": trained.info.meta.get("iter", 0) - trained.info.progress.get("left_out", 0),
        "batch": (cfg.get("train_dataloader") or {}).get("batch_size"),
        "optimizer": type_name(optimizer),
        "learning rate": optimizer.get("lr"),
        "seed": trained.info.meta.get("seed"),
    }


def other_settings(trained: TrainedModel) -> dict[str, Any]:
    """Of the model, the optimizer and the augmentation, by their keys for --cfg-options."""
    cfg = trained.cfg
    steps: list[Any] = next(
        (x["pipeline"] for x in dicts_in(cfg.get("train_dataloader")) if "pipeline" in x), []
    )
    parts = {"model": cfg.model, "optim_wrapper": cfg.get("optim_wrapper") or {}}
    parts |= {type_name(step): step for step in steps}
    return {k: v for k, v in _leaves(parts) if not {*k.split(".")} & {*_FOLLOWING}}


def differing(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for each in settings for key in each)
    rows = {key: [each.get(key) for each in settings] for key in keys}
    return {key: row for key, row in rows.items() if len({*map(repr, row)}) > 1}


def training_seconds(trained: TrainedModel) -> float | None:
    """The whole command's under --max-time, and else that of its steps."""
    if seconds := trained.info.progress.get("seconds"):
        return seconds
    hub = read_checkpoint(trained.checkpoint).get("message_hub") or {}
    times = hub.get("log_scalars", {}).get("train/time")
    return None if times is None else float(times.data[0].sum())


def _leaves(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value
