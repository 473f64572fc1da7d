"""Points a detector's config at a COCO-format folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmt_dense.data.coco_file import read_coco
from cmt_dense.data.layout import Split, find_split
from cmt_dense.engine.coco_metric import KINDS
from cmt_dense.engine.config_tree import LOADERS, datasets_in, dicts_in, type_name
from cmt_dense.engine.head_size import size_heads
from cmt_dense.errors import UserError

_KEPT_METRIC_FIELDS = ("metric", "outfile_prefix", "format_only", "collect_device", "prefix")


def use_coco(
    cfg: Config, folder: Path, splits: Mapping[str, str], classes: Sequence[str] | None
) -> None:
    """Without `classes`, they are those of the first split."""
    found = {phase: find_split(folder, split) for phase, split in splits.items()}
    for phase, split in found.items():
        _set_split(cfg, phase, split)
    first = next(iter(found.values()))
    set_classes(cfg, classes or list(read_coco(first.annotations).category_ids))


def set_classes(cfg: Config, classes: Sequence[str]) -> None:
    for dataset in datasets_in([cfg.get(loader) for loader in LOADERS]):
        dataset["metainfo"] = {**(dataset.get("metainfo") or {}), "classes": tuple(classes)}
    size_heads(cfg, len(classes))


def _set_split(cfg: Config, phase: str, split: Split) -> None:
    for dataset in datasets_in(cfg.get(f"{phase}_dataloader")):
        if type_name(dataset) != "CocoDataset":
            raise UserError(
                f"--data needs a config that reads COCO files, not {type_name(dataset)}"
            )
        dataset.update(
            type="cmt_dense.CocoDataset",
            data_root=None,
            ann_file=str(split.annotations),
            data_prefix={"img": str(split.images)},
        )
    for metric in dicts_in(cfg.get(f"{phase}_evaluator")):
        if type_name(metric) == "CocoMetric":
            _set_metric(metric, split.annotations)


def _set_metric(metric: Any, annotations: Path) -> None:
    kinds = metric.get("metric", "bbox")
    if set([kinds] if isinstance(kinds, str) else kinds) <= set(KINDS):
        kept = {field: metric[field] for field in _KEPT_METRIC_FIELDS if field in metric}
        metric.clear()
        metric.update(kept, type="cmt_dense.CocoMetric")
    metric["ann_file"] = str(annotations)
