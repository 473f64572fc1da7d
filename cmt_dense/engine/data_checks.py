"""Runs the checks of `cmt-dense check` on the data that a config reads."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config

from cmt_dense.data.checks import check_classes, check_masks, check_objects
from cmt_dense.data.choice import image_files
from cmt_dense.data.class_folder import ClassSplit
from cmt_dense.data.mask_folder import MaskSplit
from cmt_dense.data.mask_labels import Labels
from cmt_dense.data.problems import require_none_fatal, summarise
from cmt_dense.data.split import Split
from cmt_dense.engine.atomic import write_atomically
from cmt_dense.engine.config_tree import datasets_in, dicts_in
from cmt_dense.engine.max_objects import crowd_warning
from cmt_dense.errors import UserError

SPLIT_FILE = "split.json"


class Note(NamedTuple):
    """For the run's log, which does not exist yet."""

    text: str
    level: int = logging.WARNING


def check_config_data(cfg: Config, phases: Sequence[str], images: bool = True) -> list[Note]:
    """Raises for what would stop the run, or spoil it. Stock data sets are left to themselves."""
    splits = {phase: split for phase in phases if (split := split_of(cfg, phase)) is not None}
    objects = {phase: split for phase, split in splits.items() if isinstance(split, Split)}
    masks = {phase: split for phase, split in splits.items() if isinstance(split, MaskSplit)}
    problems = check_objects(objects, images)
    if masks:
        metainfo = _only_dataset(cfg, next(iter(masks))).get("metainfo") or {}
        labels = Labels.from_metainfo(metainfo) if "classes" in metainfo else None
        problems += check_masks(masks, labels, images)
    if classes := {phase: s for phase, s in splits.items() if isinstance(s, ClassSplit)}:
        problems += check_classes(classes, images)
    require_none_fatal(problems)

    notes = [Note(f"The data needs a look.\n{summarise(problems)}")] if problems else []
    if any(step.get("with_mask") for step in dicts_in(cfg.get(f"{phases[0]}_dataloader"))):
        for split in objects.values():
            split.read(masks=True)
    if "test" in objects and not objects["test"].parse().annotations:
        _require_no_scoring(cfg, objects["test"])
    if crowd := crowd_warning(cfg, phases[-1], [split.parse() for split in objects.values()]):
        notes.append(Note(crowd))
    if (last := splits.get(phases[-1])) is not None and last.holdout is not None:
        notes.append(
            Note(
                f"The data has no val split, so some images are set aside for it, by seed "
                f"{last.holdout.seed}. The run's {SPLIT_FILE} lists them",
                logging.INFO,
            )
        )
    return notes


def split_of(cfg: Config, phase: str) -> Split | MaskSplit | ClassSplit | None:
    dataset = _only_dataset(cfg, phase)
    root = str(dataset.get("data_root") or "")
    if dataset.get("type") == "cmt_dense.MaskFolderDataset":
        return MaskSplit.from_config(root, dataset["split"], dataset.get("subset"))
    if dataset.get("type") == "cmt_dense.ClassFolderDataset":
        return ClassSplit.from_config(root, dataset["split"], dataset.get("subset"))
    if dataset.get("type") == "cmt_dense.CocoDataset" and not dataset.get("backend_args"):
        paths = (dataset["ann_file"], dataset.get("data_prefix", {}).get("img", ""))
        annotations, images = (str(Path(root, path)) for path in paths)
        return Split.from_config(annotations, images, dataset.get("subset"))
    return None


def write_split(cfg: Config, folder: Path) -> None:
    """For people. The commands go by the holdout in the config."""
    splits = {phase: split_of(cfg, phase) for phase in ("train", "val")}
    if cfg.get("holdout") and all(splits.values()):
        root = Path(cfg.data_folder)
        root = root if root.is_dir() else root.parent
        names = {
            phase: [str(file).removeprefix(f"{root}/") for file in image_files(split)]
            for phase, split in splits.items()
            if split is not None
        }
        document = {"seed": cfg.holdout["seed"], **names}
        write_atomically(folder / SPLIT_FILE, json.dumps(document, indent=1) + "\n")


def _only_dataset(cfg: Config, phase: str) -> Any:
    datasets = datasets_in(cfg.get(f"{phase}_dataloader"))
    return datasets[0] if datasets and all(d == datasets[0] for d in datasets) else {}


def _require_no_scoring(cfg: Config, split: Split) -> None:
    if not all(metric.get("format_only") for metric in dicts_in(cfg.get("test_evaluator"))):
        raise UserError(
            f"{split.annotations}: has no objects, so there is nothing to score. To write results "
            "alone, pass --cfg-options test_evaluator.format_only=True "
            "test_evaluator.outfile_prefix=PATH"
        )
