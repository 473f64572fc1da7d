"""Points a classifier's config at a folder of classes, or at CIFAR.

mmpretrain is an extra, so the data sets that need it are imported late.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmt_dense.data.checks.classes import check_classes
from cmt_dense.data.dataset import Dataset
from cmt_dense.data.discovery import CLASSES
from cmt_dense.data.formats import class_folders
from cmt_dense.data.formats.class_folders import Example, in_label_order
from cmt_dense.data.problems import Problem
from cmt_dense.data.split import ListedSplit
from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import datasets_in, type_name
from cmt_dense.runs.record import Note, Setup
from cmt_dense.structures import Sample
from cmt_dense.tasks.data.base import Extent, TaskData
from cmt_dense.tasks.wiring import Metainfo, only_dataset, replace_datasets, retype, size_heads

_SIDES = (64, 224)
_CIFAR_IMAGES = 50_000


class ClassData(TaskData[ListedSplit[Example]]):
    labels = CLASSES

    def use_data(
        self, cfg: Config, dataset: Dataset[ListedSplit[Example]], trained_on: Metainfo
    ) -> None:
        first, *others = dataset.source.paths
        if others or not use_cifar(cfg, first, dataset.phases):
            use_classes(cfg, dataset, trained_on)

    def without_data(self, cfg: Config, phases: Sequence[str], trained_on: Metainfo) -> Path | None:
        """Returns the config's data folder, if it reads only one and names no classes for it."""
        datasets = datasets_in([cfg[f"{phase}_dataloader"] for phase in phases])
        roots = {dataset.get("data_root") for dataset in datasets}
        is_open = all(
            each["type"] == self.task.dataset
            and each["split"] in ("train", "val")
            and "metainfo" not in each
            for each in datasets
        )
        return Path(*roots) if is_open and len(roots) == 1 and Path(*roots).is_dir() else None

    def _split_read_by(self, dataset: Any) -> ListedSplit[Example]:
        return ListedSplit.from_config(class_folders.FORMAT, **dataset)

    def check(
        self, setup: Setup, splits: Mapping[str, ListedSplit[Example]], images: bool
    ) -> list[Problem]:
        return check_classes(splits, images)

    def extent(self, dataset: Dataset[ListedSplit[Example]]) -> Extent:
        from cmt_dense.data.mm.classes import find_cifars

        is_cifar = find_cifars(dataset.source.paths[0])
        extent = Extent(_CIFAR_IMAGES, (32, 32)) if is_cifar else super().extent(dataset)
        side = max(_SIDES[0], min(extent.typical))
        return extent._replace(typical=(side, side), sides=_SIDES)

    def training_samples(self, cfg: Config) -> tuple[Sequence[str], list[Sample]]:
        examples = self._split_read_by(only_dataset(cfg, "train")).read()
        labels = {folder: n for n, folder in enumerate(in_label_order(examples))}
        # A size of 0 fits no stored image, so each is read as displayed.
        return list(labels), [Sample(file, (0, 0), label=labels[name]) for file, name in examples]

    def size_warnings(self, setup: Setup) -> list[Note]:
        return []

    def record_facts(self, setup: Setup, dataset: Any) -> None:
        setup.record.typical_image = None  # only tiling needs it, and a classifier cannot tile


def use_classes(cfg: Config, dataset: Dataset[ListedSplit[Example]], trained_on: Metainfo) -> None:
    """Points the config at class folders, with the checkpoint's or the first split's classes."""
    from cmt_dense.data.mm.classes import folders_in, metainfo_for

    splits = dataset.by_phase()
    first = next(iter(splits.values()))
    folders = in_label_order(first.whole())
    if trained_on.get("classes"):
        metainfo = {k: trained_on[k] for k in ("classes", "class_folders") if k in trained_on}
        numbers = [str(label) for label in range(len(metainfo["classes"]))]
        if folders == numbers and {*numbers}.isdisjoint(folders_in(metainfo)):
            metainfo["class_folders"] = tuple(numbers)  # a list of labels, and no names
    else:
        metainfo = metainfo_for(folders)
        count = len(metainfo["classes"])
        outputs = cfg.model.head.get("num_classes")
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
    """Points the config at CIFAR, or returns False if `folder` does not hold it.

    If it holds both CIFAR-10 and CIFAR-100, the head's number of classes picks one.
    """
    from cmt_dense.data.mm.classes import CIFARS, find_cifars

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
