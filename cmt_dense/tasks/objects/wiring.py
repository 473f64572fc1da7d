"""Points a detector's config at its splits."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.config import Config

from cmt_dense.data.splits.split import ObjectSplit, Split
from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import LOADERS, datasets_in, dicts_in, type_name
from cmt_dense.tasks.objects.metric import KINDS
from cmt_dense.tasks.wiring import only_dataset, size_heads, takes_weights

_KEPT_METRIC_FIELDS = (
    "metric",
    "outfile_prefix",
    "format_only",
    "collect_device",
    "prefix",
    "max_objects",
)


def use_coco(cfg: Config, splits: Mapping[str, ObjectSplit], classes: Sequence[str] | None) -> None:
    """`splits` is by phase. Without `classes`, they are those of the first split."""
    for phase, split in splits.items():
        _set_split(cfg, phase, split)
    first = next(iter(splits.values()))
    set_classes(cfg, classes or list(first.parse().category_ids))
    if any(
        isinstance(a.get("segmentation"), dict) and not a["iscrowd"]
        for a in first.parse().annotations
    ):
        for step in dicts_in([*map(cfg.get, LOADERS), cfg.get("custom_hooks")]):
            if step.get("poly2mask") is False:  # mmdet would then ignore each RLE mask
                step["poly2mask"] = True


def set_classes(cfg: Config, classes: Sequence[str]) -> None:
    for dataset in datasets_in([cfg.get(loader) for loader in LOADERS]):
        dataset["metainfo"] = {**(dataset.get("metainfo") or {}), "classes": tuple(classes)}
    size_heads(cfg, len(classes))


def name_classes_for_weights(cfg: Config) -> None:
    """Tells a pretrained light head its classes, so that it keeps what it knows of them."""
    head = cfg.model.get("bbox_head")
    classes = (only_dataset(cfg, "train").get("metainfo") or {}).get("classes")
    if classes and takes_weights(head) and head.get("init_cfg"):
        head["init_cfg"]["classes"] = list(classes)


def _set_split(cfg: Config, phase: str, split: Split) -> None:
    for dataset in datasets_in(cfg.get(f"{phase}_dataloader")):
        if type_name(dataset) != "CocoDataset":
            raise UserError(
                f"--data needs a config that reads COCO files, not {type_name(dataset)}"
            )
        dataset.update(
            type="cmt_dense.CocoDataset",
            data_root=None,
            ann_file=str(split.path),
            data_prefix={"img": str(split.images)},
        )
        _set_subset(dataset, split)
    for metric in dicts_in(cfg.get(f"{phase}_evaluator")):
        if type_name(metric) == "CocoMetric":
            _set_metric(metric, split)


def _set_metric(metric: Any, split: Split) -> None:
    kinds = metric.get("metric", "bbox")
    if set([kinds] if isinstance(kinds, str) else kinds) <= set(KINDS):
        kept = {field: metric[field] for field in _KEPT_METRIC_FIELDS if field in metric}
        metric.clear()
        metric.update(kept, type="cmt_dense.CocoMetric", images=str(split.images))
    elif split.subset():
        raise UserError(f"the metric {kinds!r} needs a val split in a COCO file of its own")
    metric["ann_file"] = str(split.path)
    _set_subset(metric, split)


def _set_subset(part: Any, split: Split) -> None:
    part.pop("subset", None)
    if subset := split.subset():
        part["subset"] = subset
