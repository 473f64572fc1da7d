"""Applies --data to a config, and checks the data that the config then reads."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmt_dense.data.checks.images import LEAK, NEAR_COPY, SHARED_GROUP, shared_groups
from cmt_dense.data.checks.scans import pixel_problems
from cmt_dense.data.dataset import Dataset
from cmt_dense.data.discovery import data_for
from cmt_dense.data.files import DataSource
from cmt_dense.data.guesses import scored_guesses
from cmt_dense.data.labels.objects import SCORED
from cmt_dense.data.problems import Problem, require_none_fatal, summarise
from cmt_dense.data.splitting import HoldoutOptions
from cmt_dense.errors import UserError
from cmt_dense.files import write_atomically
from cmt_dense.options.commands import TEST_DEV, RunOptions
from cmt_dense.run_files import SPLIT_FILE
from cmt_dense.runs.config_tree import LOADERS, datasets_in
from cmt_dense.runs.record import Facts, Note, Setup
from cmt_dense.tasks import task_of
from cmt_dense.tasks.base import AnyTask
from cmt_dense.tasks.data.base import TaskData
from cmt_dense.tasks.data.classes import ClassData
from cmt_dense.tasks.data.objects import InstanceMaskData, ObjectData
from cmt_dense.tasks.data.semantic import MaskData
from cmt_dense.tasks.setup import require_data
from cmt_dense.tasks.wiring import Metainfo

LEAKED = Note(
    "The model was trained on some val images, so these figures are too good", is_caveat=True
)
NEARLY_LEAKED = Note(
    "Some scored images are much like training images, so new scenes will score lower",
    is_caveat=True,
)
_SCORED_BY_A_MODEL = Note(
    "Some labels carry a model's score, so these figures show agreement with that model",
    is_caveat=True,
)

_DATA: dict[str, Callable[[AnyTask], TaskData[Any]]] = {
    "detection": ObjectData,
    "instance": InstanceMaskData,
    "semantic": MaskData,
    "classification": ClassData,
}


def data_side(task: AnyTask) -> TaskData[Any]:
    return _DATA[task.name](task)


def data_of(cfg: Config) -> TaskData[Any]:
    return data_side(task_of(cfg))


def dataset_for(
    setup: Setup,
    options: RunOptions,
    phases: Mapping[str, str],
    holdout: HoldoutOptions,
    trained_on: Metainfo | None = None,
    needs_data: str | None = None,
) -> Dataset[Any] | None:
    """Returns the data that a command's flags name, or None if the config's own is to stay.

    Args:
        phases: The split that each phase is to read.
        needs_data: The name of a given flag that requires the run's data to be read again.
    """
    cfg = setup.cfg
    task = task_of(cfg)
    phases = {phase: split for phase, split in phases.items() if cfg.get(f"{phase}_dataloader")}
    source = _data_to_read(setup, options, holdout, needs_data)
    if source is None:
        folder = data_side(task).without_data(cfg, list(phases), trained_on or {})
        if folder is None:
            return None
        source = DataSource((folder,))
    return Dataset(source, data_side(task).labels, options, holdout, phases)


def use_dataset(
    setup: Setup, dataset: Dataset[Any], trained_on: Metainfo, is_thorough: bool = True
) -> None:
    """Points the config at the data. If `is_thorough`, it also notes the files that are unused."""
    data_of(setup.cfg).use_data(setup.cfg, dataset, trained_on)
    setup.record.set_data(dataset.source, dataset.holdouts if dataset.is_read else ())
    if is_thorough and dataset.is_read and (leftovers := dataset.unused_files()[1]):
        setup.notes.append(Note(f"Not all of the data is used.\n{summarise(leftovers)}"))


def set_test_data(setup: Setup, options: RunOptions, split: str | None, facts: Facts) -> None:
    """Points the test phase at a split, by default val, with the classes of the weights."""
    if split == TEST_DEV:
        stored = setup.record.data.paths if setup.record.data else ()
        own = [
            Path(x["data_root"])
            for x in datasets_in(setup.cfg.test_dataloader)
            if x.get("data_root")
        ]
        data_of(setup.cfg).use_test_dev(setup.cfg, options.paths or stored or own, facts.metainfo)
        setup.record.set_data(None, ())
        return
    recorded = facts.record.holdouts or setup.record.holdouts
    seen = facts.training_thumbnails() if recorded and options.paths else None
    holdout = HoldoutOptions(recorded=recorded, seen=seen)
    phases = {"test": split or "val"}
    dataset = dataset_for(setup, options, phases, holdout, facts.metainfo, split and "--split")
    if dataset is not None:
        use_dataset(setup, dataset, facts.metainfo, not options.skip_image_check)


def _data_to_read(
    setup: Setup, options: RunOptions, holdout: HoldoutOptions, needs_data: str | None
) -> DataSource | None:
    """Returns the data of --data, or the run's own if a flag changes how it is read, or None."""
    stored = setup.record.data
    kind = data_of(setup.cfg).labels
    if options.paths:
        given = data_for(kind, options.paths, options)
        is_same = stored and stored.paths == tuple(path.resolve() for path in given.paths)
        earlier = stored.unlabelled if stored and is_same else None
        return given._replace(unlabelled=given.unlabelled or earlier)
    flags = {
        "--classes or --ignore-index": (options.classes, options.ignore_index) != (None, None),
        "--split-seed, --val-share or --group": holdout.is_asked_for,
        "--format": options.format is not None,
        "--unlabelled": options.unlabelled is not None,
        needs_data: needs_data is not None,
    }
    if (flag := next((name for name, is_given in flags.items() if is_given), None)) is None:
        return None
    if stored is None:
        raise UserError(f"{flag} needs --data")
    asked = data_for(kind, stored.paths, options)
    return stored._replace(**{name: value for name, value in asked._asdict().items() if value})


def forget_classes(setup: Setup) -> None:
    """Removes the classes that an earlier run's --data put into the config."""
    if setup.record.data_folder:
        for dataset in datasets_in([setup.cfg.get(loader) for loader in LOADERS]):
            dataset.pop("metainfo", None)


def set_workers(cfg: Config, count: int) -> None:
    cfg.default_workers = None  # keeps this number, on CUDA too
    for loader in filter(None, map(cfg.get, LOADERS)):
        loader["num_workers"] = count


def check_config_data(setup: Setup, phases: Sequence[str], images: bool = True) -> None:
    """Raises for data problems that would stop or spoil the run, and notes the lesser ones.

    The contents of OpenMMLab's stock data sets are not checked.
    """
    require_data(setup, phases)
    task = task_of(setup.cfg)
    splits = {
        phase: split for phase in phases if (split := data_side(task).split_of(setup.cfg, phase))
    }
    problems = data_side(task).check(setup, splits, images) if splits else []
    scored = [split for phase, split in splits.items() if phase != "train"]
    problems += [x for split in scored if split.name != "train" for x in scored_guesses(split)]
    require_none_fatal(problems)
    holdouts = [each for split in splits.values() for each in split.holdouts]
    if splits.keys() >= {"train", "val"}:
        pattern = holdouts[0].group if holdouts else None
        problems += shared_groups(splits["train"].files(), splits["val"].files(), pattern)
    _note(setup, problems)
    kinds = {problem.kind for problem in problems}
    if kinds & {LEAK, NEAR_COPY, SHARED_GROUP}:
        setup.notes.append(LEAKED if LEAK in kinds else NEARLY_LEAKED)
    if any(problem.kind == SCORED for split in scored for problem in split.parse().problems):
        setup.notes.append(_SCORED_BY_A_MODEL)
    if holdouts:
        text = (
            "The data has no val split, so some images are set aside for it, by seed "
            f"{holdouts[0].seed}. The run's {SPLIT_FILE} lists them"
        )
        setup.notes.append(Note(text, logging.INFO))


def check_pixels(setup: Setup, phases: Sequence[str], images: bool) -> None:
    """Checks the images against the run's bands and intensity range."""
    splits = filter(None, (data_of(setup.cfg).split_of(setup.cfg, phase) for phase in phases))
    files = [file for split in splits for file in split.files()] if images else []
    require_none_fatal(problems := pixel_problems(setup.record.pixels, files))
    _note(setup, problems)


def _note(setup: Setup, problems: Sequence[Problem]) -> None:
    if problems:
        setup.notes.append(Note(f"The data needs a look.\n{summarise(problems)}"))


def write_split(setup: Setup, folder: Path) -> None:
    """Lists the train and val images in split.json, for people. Commands use the record."""
    cfg = setup.cfg
    record = setup.record
    splits = {phase: data_of(cfg).split_of(cfg, phase) for phase in ("train", "val")}
    if record.holdout and record.data and all(splits.values()):
        root = Path(os.path.commonpath(record.data.paths))
        root = root if root.is_dir() else root.parent
        names = {
            phase: [str(file).removeprefix(f"{root}/") for file in split.files()]
            for phase, split in splits.items()
            if split
        }
        document = {"seed": record.holdout.seed, **names}
        write_atomically(folder / SPLIT_FILE, json.dumps(document, indent=1) + "\n")
