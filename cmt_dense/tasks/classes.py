"""One class for a whole image. mmpretrain is an extra, so it is imported late."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config

from cmt_dense.compat.environment import require_mmpretrain
from cmt_dense.data.checks.classes import check_classes
from cmt_dense.data.dataset import Dataset
from cmt_dense.data.discovery import CLASSES
from cmt_dense.data.formats import class_folders
from cmt_dense.data.formats.class_folders import Example, in_label_order
from cmt_dense.data.problems import Problem
from cmt_dense.data.split import ListedSplit
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.runs.config_tree import LOADERS, datasets_in, dicts_in, type_name
from cmt_dense.runs.record import Note, Setup
from cmt_dense.structures import Classification
from cmt_dense.tasks.base import Arrays, Axes, Figure, Step, Task
from cmt_dense.tasks.image_size import Extent, require_usable_size
from cmt_dense.tasks.wiring import Metainfo, replace_datasets, retype, size_heads

_FIGURES = (
    Figure("accuracy/top1", "top-1", "Accuracy: top-1"),
    Figure("accuracy/top5", "top-5", "top-5"),
    Figure("accuracy/mean_per_class", "mean per class", "mean per class"),
)
_SIDES = (64, 224)
_CIFAR_IMAGES = 50_000
_OUTPUTS: Axes = {"scores": {}}


def use_classes(cfg: Config, dataset: Dataset[ListedSplit[Example]], trained_on: Metainfo) -> None:
    """The classes are those of the checkpoint, or else of the first split."""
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


class Classifying(Task[Classification, ListedSplit[Example]]):
    name, noun, scope, labels = "classification", "classifier", "mmpretrain", CLASSES
    dataset = "cmt_dense.ClassFolderDataset"
    metric, recipe = "cmt_dense.Accuracy", "classifier_cmt_ti_small"
    pretrained_recipe = "classifier_cmt_micro"
    headlines = (_FIGURES,)
    prediction, outputs, unit = Classification, _OUTPUTS, "images"

    def claims(self, cfg: Config, model: Any) -> bool:
        return type_name(model) == "ImageClassifier"

    def require_library(self, source: object) -> None:
        require_mmpretrain(source)

    def use_data(
        self, cfg: Config, dataset: Dataset[ListedSplit[Example]], trained_on: Metainfo
    ) -> None:
        first, *others = dataset.source.paths
        if others or not use_cifar(cfg, first, dataset.phases):
            use_classes(cfg, dataset, trained_on)

    def without_data(self, cfg: Config, phases: Sequence[str], trained_on: Metainfo) -> Path | None:
        """The one folder that a config reads and whose classes it leaves open."""
        datasets = datasets_in([cfg[f"{phase}_dataloader"] for phase in phases])
        roots = {dataset.get("data_root") for dataset in datasets}
        is_open = all(
            each["type"] == self.dataset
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

    def size_warnings(self, setup: Setup) -> list[Note]:
        return []

    def record_facts(self, setup: Setup, dataset: Any) -> None:
        setup.record.typical_image = None  # it takes no tiles

    def require_any_size(self, option: str) -> None:
        raise UserError(
            f"{option}: a classifier gives one answer for a whole image, and needs its resize and "
            "crop"
        )

    def scale_with_backbone(self, cfg: Config, size: Size, ratio: float) -> None:
        self.set_image_size(cfg, [round(side * ratio) for side in size])

    def image_size(self, cfg: Config) -> tuple[int, ...] | None:
        return (side, side) if (side := _crop_side(cfg)) else super().image_size(cfg)

    def set_image_size(self, cfg: Config, size: Sequence[int]) -> None:
        if (old := _crop_side(cfg)) is None:
            return super().set_image_size(cfg, size)
        require_usable_size(size)
        if size[0] != size[1]:
            raise UserError(
                f"--image-size {size[0]} {size[1]}: this classifier takes a square crop"
            )
        steps = dicts_in([cfg.get(name) for name in (*LOADERS, "tta_pipeline")])
        for step in {id(step): step for step in steps}.values():
            for field in step.keys() & {"scale", "crop_size"}:
                if isinstance(step[field], int):
                    step[field] = max(1, step[field] * size[0] // old)

    def flip_tta(self, cfg: Config, steps: list[Step], pack: Step) -> tuple[Step, list[Step]]:
        return {"type": "AverageClsScoreTTA"}, [pack]

    def evaluator(self, max_objects: int | None) -> dict[str, Any]:
        return {"type": self.metric, "topk": (1, 5)}

    def show_with(self, runner: Any, hook: Any, folder: Path | None) -> None:
        hook.enable = True
        hook.interval = 1
        hook.out_dir = folder and str(folder)

    def read(
        self, sample: Any, size: Size, classes: Sequence[str], model: Any, is_tile: bool
    ) -> Classification:
        return Classification(classes, sample.pred_score.float().cpu().numpy())

    def read_exported(self, found: Arrays, size: Size, classes: Sequence[str]) -> Classification:
        return Classification(classes, found["scores"])

    def agreement(self, found: Arrays, sample: Any) -> tuple[int, int]:
        return int(np.allclose(found["scores"], sample.pred_score.numpy(), 1e-2, 1e-5)), 1

    def fill(self, sample: Any, found: Classification) -> None:
        sample.set_pred_score(torch.from_numpy(found.scores)).set_pred_label(found.label)

    def classes_to_label(self, classes: Sequence[str], form: str) -> list[str]:
        raise UserError(f"--format {form}: holds objects or masks. A classifier takes --format csv")


def _crop_side(cfg: Config) -> int | None:
    steps = dicts_in(cfg.get("test_dataloader") or cfg.get("val_dataloader"))
    sides = (step["crop_size"] for step in steps if type_name(step) == "CenterCrop")
    return next((side for side in sides if isinstance(side, int)), None)
