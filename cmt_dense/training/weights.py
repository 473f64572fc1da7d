"""Applies --pretrained and --finetune, which choose a run's starting weights."""

import os
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.registry import MODELS
from torch import Tensor

from cmt_dense import shipped
from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.data.names import match_class
from cmt_dense.errors import UserError
from cmt_dense.models.weights import (
    PUBLISHED_FILES,
    describe_mismatch,
    has_published_names,
    pretrained_classes,
    variant_in,
    weights_in,
    whole_model_weights,
    with_adapted_stem,
)
from cmt_dense.options.declaring import StrPath
from cmt_dense.run_files import last_checkpoint, starting_weights
from cmt_dense.runs.config_tree import dicts_in
from cmt_dense.runs.model_file import is_model_file
from cmt_dense.runs.run import facts_in
from cmt_dense.tasks.building import forget_pretrained
from cmt_dense.tasks.wiring import size_heads, takes_weights

PUBLISHED = "published"
SHIPPED = "shipped"
NONE = "none"


def is_scratch(source: StrPath | None) -> bool:
    return os.fspath(source or "").lower() == NONE


def set_pretrained(cfg: Config, source: str) -> None:
    backbone = cfg.model.backbone
    forget_pretrained(cfg)
    if is_scratch(source):
        # Random weights have no statistics worth keeping, and no stage worth freezing.
        for name, value in (("norm_eval", False), ("frozen_stages", -1)):
            if name in backbone:
                backbone[name] = value
        return
    file = weights_at(source, backbone.get("arch"))
    has_detector = is_model_file(file) or file == shipped.WEIGHTS
    has_detector = has_detector and pretrained_classes(read_checkpoint(file)) is not None
    parts = filter(takes_weights, cfg.model.values()) if has_detector else ()
    for part in (backbone, *parts):
        part["init_cfg"] = {"type": "Pretrained", "checkpoint": file}


def weights_at(source: str, arch: object = None) -> str:
    """Returns the file or URL that a value of --pretrained stands for."""
    if source == PUBLISHED:
        if not isinstance(arch, str) or arch not in PUBLISHED_FILES:
            raise UserError(
                f"--pretrained published: only {', '.join(PUBLISHED_FILES)} have such weights"
            )
        return PUBLISHED_FILES[arch]
    if source == SHIPPED:
        if arch not in (None, shipped.ARCH):
            raise UserError(f"--pretrained shipped: those weights need --arch {shipped.ARCH}")
        return shipped.WEIGHTS
    if "://" in source:
        return source
    if not (path := Path(source).expanduser()).exists():
        raise UserError(
            f"--pretrained {source}: no such file. It takes a file, a work directory, a URL, "
            "shipped, published or none"
        )
    return str((starting_weights(path) if path.is_dir() else path).resolve())


def variant_at(source: StrPath) -> str | None:
    """Returns the variant whose weights --pretrained names, or None for `none` and `published`."""
    if is_scratch(source) or source == PUBLISHED:
        return None
    file = weights_at(os.fspath(source))
    return variant_in(read_checkpoint(file), file, "Name a config that fits it")


def is_from_imagenet(source: str) -> bool:
    """Whether these are the authors' weights: by their URL, or by the names in a local file."""
    if "://" in source:
        return source.startswith(shipped.PUBLISHED_URL)
    return Path(source).is_file() and has_published_names(
        weights_in(read_checkpoint(source), source)
    )


def set_finetune(cfg: Config, source: str) -> None:
    path = Path(source).expanduser()
    if "://" not in source:
        if not path.exists():
            raise UserError(f"--finetune {source}: no such checkpoint or work directory")
        source = str((last_checkpoint(path) if path.is_dir() else path).resolve())
    cfg.load_from = source


class FineTuneHook(Hook):
    """Loads the weights to fine-tune, and matches the rows of its class layers by name.

    mmengine would keep class layers whose size happens to fit, and only log a wrong backbone.
    """

    priority = "HIGHEST"  # so that an EMA starts from the same weights

    def __init__(self, source: str, classes: Sequence[str] | None) -> None:
        self.source = source
        self.classes = classes

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        wanted = model.state_dict()
        found = whole_model_weights(model, checkpoint, self.source)
        found = with_adapted_stem(found, wanted)
        if mismatch := describe_mismatch(_backbone(wanted), _backbone(found)):
            raise UserError(f"{self.source}: does not fit the config's backbone: {mismatch}")

        old = self.classes or facts_in(checkpoint, self.source).metainfo.get("classes")
        new = runner.train_dataloader.dataset.metainfo.get("classes") or ()
        unfit = {n for n in wanted if n not in found or found[n].shape != wanted[n].shape}
        unfit = {name for name in unfit if not name.endswith("num_batches_tracked")}
        has_other_classes = bool(unfit) if old is None else list(old) != list(new)
        fresh = _class_layers(runner.cfg, wanted) if has_other_classes else {}
        kept = {n: found[n] for n in wanted if n in found and n not in {*fresh, *unfit}}
        message = f"Fine-tuning from {self.source}: kept {len(kept)} of {len(wanted)} tensors"
        if fresh:
            matches = {label: match_class(name, old or ()) for label, name in enumerate(new)}
            known = {n: list(old or ()).index(name) for n, name in matches.items() if name}
            for name in fresh.keys() & found.keys() if known else ():
                counts = len(old or ()), len(new)
                kept[name] = _by_class(name, found[name], wanted[name], fresh[name], known, counts)
            added = [name for label, name in enumerate(new) if label not in known]
            message += f". In {_layers(fresh)}, {len(known)} classes keep their weights"
            message += f", and these start anew: {_some(added)}" if added else ""
        runner.logger.info(message)
        if others := unfit - fresh.keys():
            runner.logger.warning(
                f"{self.source} is another model than the config's. These layers are missing "
                f"from it or of another shape, and start anew too: {_layers(others)}"
            )
        checkpoint["state_dict"] = {**wanted, **kept}


def _backbone(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in state.items() if name.startswith("backbone.")}


def _class_layers(cfg: Config, state: Mapping[str, Tensor]) -> dict[str, int]:
    """Returns the tensors whose shape depends on the number of classes, with each class's rows."""
    other = deepcopy(cfg)
    size_heads(other, 1 + max(part.get("num_classes", 0) for part in dicts_in(other.model)))
    larger = MODELS.build(other.model).state_dict()
    return {
        name: len(larger[name]) - len(tensor) if name in larger else 0
        for name, tensor in state.items()
        if name not in larger or larger[name].shape != tensor.shape
    }


def _by_class(
    name: str, old: Tensor, new: Tensor, rows: int, known: Mapping[int, int], counts: Sequence[int]
) -> Tensor:
    """Copies `old` into `new` by class. `known` maps new labels to old, of `counts` classes."""
    extras = {len(each) - rows * count for each, count in zip((old, new), counts, strict=True)}
    if rows < 1 or old.shape[1:] != new.shape[1:] or len(extras) > 1 or max(extras) % rows:
        return new
    extra = max(extras) // rows
    merged = new.clone()
    # R-CNN's box layer has four rows for each class. Others repeat all classes for each anchor.
    source, target = (
        each.unflatten(0, (-1, rows))
        if "reg" in name
        else each.unflatten(0, (rows, -1)).transpose(0, 1)
        for each in (old.to(new), merged)
    )
    first = extra if extra > 1 else 0  # YOLO's box comes first, and a background comes last
    target[:first] = source[:first]
    target[first + counts[1] :] = source[first + counts[0] :]
    for label, row in known.items():
        target[first + label] = source[first + row]
    return merged


def _layers(tensors: Collection[str]) -> str:
    return _some(sorted({name.rpartition(".")[0] for name in tensors}), 12)


def _some(names: Sequence[str], most: int = 4) -> str:
    ending = ", …" if len(names) > most else ""
    return ", ".join(names[:most]) + ending
