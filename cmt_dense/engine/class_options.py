"""Points a classifier's config at a folder of classes, or at CIFAR."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmt_dense.data.class_dataset import CIFARS, find_cifars, folders_in, metainfo_for
from cmt_dense.data.class_folder import ClassSplit
from cmt_dense.engine.config_tree import datasets_in, dicts_in, type_name
from cmt_dense.engine.head_size import size_heads
from cmt_dense.errors import UserError

_KEPT_DATASET_FIELDS = ("pipeline", "indices", "test_mode", "_scope_")


def use_classes(
    cfg: Config, splits: Mapping[str, ClassSplit], trained_on: Mapping[str, Any]
) -> None:
    """`splits` is by phase. The classes are those of the checkpoint, or else of the first split."""
    first = next(iter(splits.values()))
    if trained_on.get("classes"):
        metainfo = {k: trained_on[k] for k in ("classes", "class_folders") if k in trained_on}
        numbers = [str(label) for label in range(len(metainfo["classes"]))]
        if first.folders() == numbers and {*numbers}.isdisjoint(folders_in(metainfo)):
            metainfo["class_folders"] = tuple(numbers)  # a list of labels, and no names
    else:
        metainfo = metainfo_for(first.folders())
        count, outputs = len(metainfo["classes"]), cfg.model.head.get("num_classes")
        if "train" not in splits and count != outputs:
            raise UserError(
                f"{first.folder}: has {count} classes, and the model {outputs}. The checkpoint "
                "does not name its classes, so the data needs a folder for every one"
            )
    for phase, split in splits.items():
        fields = {"type": "cmt_dense.ClassFolderDataset", "data_root": str(split.folder)}
        subset = {"subset": split.subset()} if split.holdout else {}
        _set_dataset(cfg, phase, {**fields, "split": split.name, "metainfo": metainfo, **subset})
    size_heads(cfg, len(metainfo["classes"]))


def use_cifar(cfg: Config, folder: Path, splits: Mapping[str, str]) -> bool:
    """False if `folder` is not CIFAR. Of two that it holds, the head's size picks one."""
    if not (found := find_cifars(folder)):
        return False
    size = next(iter(found)) if len(found) == 1 else cfg.model.head.get("num_classes")
    if size not in found:
        raise UserError(
            f"{folder}: holds both CIFARs. Name one: --data {folder / CIFARS[10].base_folder}"
        )
    for phase, split in splits.items():
        fields = {"type": "cmt_dense.CifarDataset", "data_root": str(found[size]), "size": size}
        _set_dataset(cfg, phase, {**fields, "split": split})
    size_heads(cfg, size)
    return True


def _set_dataset(cfg: Config, phase: str, fields: Mapping[str, Any]) -> None:
    datasets = datasets_in(cfg[f"{phase}_dataloader"])
    if not datasets:
        raise UserError(f"--data: found no data set that reads files in {cfg.filename}")
    for dataset in datasets:
        kept = {field: dataset[field] for field in _KEPT_DATASET_FIELDS if field in dataset}
        if not any(type_name(step) == "LoadImageFromFile" for step in kept.get("pipeline", ())):
            raise UserError(f"--data needs LoadImageFromFile in the pipelines of {cfg.filename}")
        dataset.clear()
        dataset.update(kept, **fields)
    for metric in dicts_in(cfg.get(f"{phase}_evaluator")):
        if type_name(metric) == "Accuracy":
            metric["type"] = "cmt_dense.Accuracy"
