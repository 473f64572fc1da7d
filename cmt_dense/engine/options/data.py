"""Applies --data, --classes and --ignore-index, whatever the config's task."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from mmengine.config import Config

from cmt_dense.data.splits.choice import HoldoutOptions
from cmt_dense.data.splits.finding import MASKS
from cmt_dense.errors import UserError
from cmt_dense.flags.shared import RunOptions
from cmt_dense.runs.config_tree import LOADERS, datasets_in
from cmt_dense.runs.record import Setup
from cmt_dense.tasks import task_of
from cmt_dense.tasks.wiring import DataRequest, Metainfo


def set_data(
    setup: Setup,
    options: RunOptions,
    splits: Mapping[str, str],
    holdout: HoldoutOptions,
    trained_on: Metainfo | None = None,
) -> None:
    """The arguments are those of a `DataRequest`."""
    cfg, task, trained_on = setup.cfg, task_of(setup.cfg), trained_on or {}
    folder = None if options.data is None else Path(options.data)
    splits = {phase: split for phase, split in splits.items() if cfg.get(f"{phase}_dataloader")}
    if options.classes is not None or options.ignore_index is not None:
        if task.labels is not MASKS:
            raise UserError(
                "--classes and --ignore-index describe the masks of semantic segmentation. "
                f"{Path(cfg.filename).name} is a {task.noun}, whose labels name their classes"
            )
        folder = folder or stored_folder(setup, "--classes or --ignore-index")
    if (holdout.seed, holdout.share) != (None, None):
        folder = folder or stored_folder(setup, "--split-seed or --val-share")
    if folder := folder or task.without_data(cfg, list(splits), trained_on):
        request = DataRequest(folder, splits, options, trained_on, holdout)
        task.use_data(cfg, request)
        setup.record.data_folder, setup.record.holdout = str(folder.resolve()), request.drawn


def forget_classes(setup: Setup) -> None:
    """Those that an earlier run's --data put into its config."""
    if setup.record.data_folder:
        for dataset in datasets_in([setup.cfg.get(loader) for loader in LOADERS]):
            dataset.pop("metainfo", None)


def stored_folder(setup: Setup, flag: str) -> Path:
    """The --data of the run that a config comes from."""
    if setup.record.data_folder is None:
        raise UserError(f"{flag} needs --data")
    return Path(setup.record.data_folder)


def require_data(setup: Setup, phases: Sequence[str]) -> None:
    """mmengine would build the model first, and then fail with a traceback."""
    cfg, folder = setup.cfg, setup.record.data_folder
    if folder and not Path(folder).exists():
        raise UserError(f"{folder}: the run's data is no longer there. Pass --data DIR")
    for dataset in datasets_in([cfg.get(f"{phase}_dataloader") for phase in phases]):
        root = str(dataset.get("data_root") or "")
        is_local = "://" not in root and not dataset.get("backend_args")
        if is_local and not Path(root).is_dir() and not dataset.get("download"):
            raise UserError(
                f"{root}: no such folder, and {Path(cfg.filename).name} reads its data there. "
                "Pass --data DIR"
            )


def set_workers(cfg: Config, count: int) -> None:
    cfg.default_workers = None  # so that the number stays, on CUDA too
    for loader in filter(None, map(cfg.get, LOADERS)):
        loader["num_workers"] = count
