"""Points a classifier's config at a folder of classes, or at CIFAR."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmt_dense.data.datasets.classes import CIFARS, find_cifars, folders_in, metainfo_for
from cmt_dense.data.formats.class_folders import in_label_order
from cmt_dense.data.splits.finding import CLASSES
from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import datasets_in, type_name
from cmt_dense.tasks.wiring import DataRequest, replace_datasets, retype, size_heads


def use_classes(cfg: Config, request: DataRequest) -> None:
    """The classes are those of the checkpoint, or else of the first split."""
    splits, trained_on = request.choose(CLASSES), request.trained_on
    first = next(iter(splits.values()))
    folders = in_label_order(first.whole())
    if trained_on.get("classes"):
        metainfo = {k: trained_on[k] for k in ("classes", "class_folders") if k in trained_on}
        numbers = [str(label) for label in range(len(metainfo["classes"]))]
        if folders == numbers and {*numbers}.isdisjoint(folders_in(metainfo)):
            metainfo["class_folders"] = tuple(numbers)  # a list of labels, and no names
    else:
        metainfo = metainfo_for(folders)
        count, outputs = len(metainfo["classes"]), cfg.model.head.get("num_classes")
        if "train" not in splits and count != outputs:
            raise UserError(
                f"{first.path}: has {count} classes, and the model {outputs}. The checkpoint "
                "does not name its classes, so the data needs a folder for every one"
            )
    for phase, split in splits.items():
        fields = split.fields()
        _set_dataset(cfg, phase, type="cmt_dense.ClassFolderDataset", metainfo=metainfo, **fields)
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
        _set_dataset(cfg, phase, split=split, **fields)
    size_heads(cfg, size)
    return True


def _set_dataset(cfg: Config, phase: str, **fields: Any) -> None:
    replace_datasets(cfg, phase, **fields)
    for dataset in datasets_in(cfg[f"{phase}_dataloader"]):
        if not any(type_name(step) == "LoadImageFromFile" for step in dataset.get("pipeline", ())):
            raise UserError(f"--data needs LoadImageFromFile in the pipelines of {cfg.filename}")
    retype(cfg.get(f"{phase}_evaluator"), ["Accuracy"], "cmt_dense.Accuracy")
