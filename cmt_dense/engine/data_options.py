"""Applies --data, --classes and --ignore-index, whatever the config's task."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmt_dense.data.choice import HoldoutOptions, choose_splits
from cmt_dense.data.class_folder import find_class_splits
from cmt_dense.data.layout import find_splits
from cmt_dense.data.mask_folder import find_mask_splits
from cmt_dense.engine.coco_options import set_classes, use_coco
from cmt_dense.engine.config_tree import LOADERS, datasets_in, is_classifier, is_semantic
from cmt_dense.engine.mask_options import use_masks
from cmt_dense.errors import UserError


def set_data(
    cfg: Config,
    folder: Path | None,
    splits: Mapping[str, str],
    classes: Sequence[str] | None = None,
    ignore_index: int | None = None,
    trained_on: Mapping[str, Any] | None = None,
    holdout: HoldoutOptions | None = None,
) -> None:
    """`splits` gives each phase ("train", "val" or "test") the split of `folder` that it reads.

    The classes in `trained_on`, a checkpoint's metainfo, win over the data's own order.
    """
    trained_on, holdout = trained_on or {}, holdout or HoldoutOptions()
    splits = {phase: split for phase, split in splits.items() if cfg.get(f"{phase}_dataloader")}
    if classes is not None or ignore_index is not None:
        if not is_semantic(cfg):
            kind = "classifier" if is_classifier(cfg) else "detector"
            raise UserError(
                "--classes and --ignore-index describe the masks of semantic segmentation. "
                f"{Path(cfg.filename).name} is a {kind}, whose labels name their classes"
            )
        folder = folder or stored_folder(cfg, "--classes or --ignore-index")
    if (holdout.seed, holdout.share) != (None, None):
        folder = folder or stored_folder(cfg, "--split-seed or --val-share")

    if folder is None and is_classifier(cfg):
        folder = _own_class_folder(cfg, splits)
    if folder is None:
        types = {dataset["type"] for dataset in datasets_in(cfg.get("test_dataloader"))}
        if trained_on.get("classes") and "cmt_dense.CocoDataset" in types:
            set_classes(cfg, trained_on["classes"])
        return
    found: Any
    if is_classifier(cfg):
        from cmt_dense.engine import class_options  # which needs the extra

        if class_options.use_cifar(cfg, folder, splits):
            cfg.update(data_folder=str(folder.resolve()), holdout=None)
            return
        found = find_class_splits(folder)
    else:
        found = find_mask_splits(folder) if is_semantic(cfg) else find_splits(folder)
    chosen = choose_splits(folder, found, splits.values(), holdout, "train" in splits)
    by_phase = {phase: chosen[split] for phase, split in splits.items()}
    if is_classifier(cfg):
        class_options.use_classes(cfg, by_phase, trained_on)
    elif is_semantic(cfg):
        use_masks(cfg, by_phase, classes, ignore_index, trained_on)
    else:
        use_coco(cfg, by_phase, trained_on.get("classes"))
    drawn = next((split.holdout for split in by_phase.values() if split.holdout), None)
    cfg.update(data_folder=str(folder.resolve()), holdout=drawn and drawn.to_config())


def _own_class_folder(cfg: Config, phases: Iterable[str]) -> Path | None:
    """The one folder that a config reads and whose classes it leaves open, to treat as --data."""
    datasets = datasets_in([cfg[f"{phase}_dataloader"] for phase in phases])
    roots = {dataset.get("data_root") for dataset in datasets}
    is_open = all(
        each["type"] == "cmt_dense.ClassFolderDataset"
        and each["split"] in ("train", "val")
        and "metainfo" not in each
        for each in datasets
    )
    return Path(*roots) if is_open and len(roots) == 1 and Path(*roots).is_dir() else None


def forget_classes(cfg: Config) -> None:
    """Those that an earlier run's --data put into its config."""
    if "data_folder" in cfg:
        for dataset in datasets_in([cfg.get(loader) for loader in LOADERS]):
            dataset.pop("metainfo", None)


def stored_folder(cfg: Config, flag: str) -> Path:
    """The --data of the run that a config comes from."""
    if "data_folder" not in cfg:
        raise UserError(f"{flag} needs --data")
    return Path(cfg.data_folder)


def require_data(cfg: Config, phases: Sequence[str]) -> None:
    """mmengine would build the model first, and then fail with a traceback."""
    if "data_folder" in cfg and not Path(cfg.data_folder).exists():
        raise UserError(f"{cfg.data_folder}: the run's data is no longer there. Pass --data DIR")
    for dataset in datasets_in([cfg.get(f"{phase}_dataloader") for phase in phases]):
        root = str(dataset.get("data_root") or "")
        is_local = "://" not in root and not dataset.get("backend_args")
        if is_local and not Path(root).is_dir() and not dataset.get("download"):
            raise UserError(
                f"{root}: no such folder, and {Path(cfg.filename).name} reads its data there. "
                "Pass --data DIR"
            )
