"""Points a config at a data folder, and fits it to that folder's classes and an image size."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmt_dense.data.layout import Split
from cmt_dense.engine.coco_metric import KINDS
from cmt_dense.engine.config_tree import LOADERS, dicts_in, type_name
from cmt_dense.errors import UserError

# The (width, height) fields of mmcv's and mmdet's transforms.
_SIZE_FIELDS = ("scale", "scales", "img_scale", "crop_size", "size")
_KEPT_METRIC_FIELDS = ("metric", "outfile_prefix", "format_only", "collect_device", "prefix")


def set_split(cfg: Config, phase: str, split: Split) -> None:
    """`phase` is "train", "val" or "test"."""
    for dataset in _datasets(cfg, f"{phase}_dataloader"):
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


def set_classes(cfg: Config, classes: Sequence[str]) -> None:
    for loader in LOADERS:
        for dataset in _datasets(cfg, loader):
            dataset["metainfo"] = {**(dataset.get("metainfo") or {}), "classes": tuple(classes)}
    for part in dicts_in(cfg.model):
        if "num_classes" in part:
            part["num_classes"] = len(classes)


def set_image_size(cfg: Config, size: Sequence[int]) -> None:
    """Makes `size` the test size, and changes every other size of the pipelines in proportion."""
    steps = dicts_in(cfg.get("test_dataloader") or cfg.get("val_dataloader"))
    old = next((s["scale"] for s in steps if type_name(s) == "Resize" and "scale" in s), None)
    if not isinstance(old, list | tuple):
        raise UserError("--image-size needs a test pipeline with Resize(scale=(width, height))")

    def scaled(value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return value
        if len(value) == 2 and all(isinstance(side, int) for side in value):
            return tuple(round(v * n / o) for v, n, o in zip(value, size, old, strict=True))
        return type(value)(scaled(item) for item in value)

    roots = [cfg.get(name) for name in (*LOADERS, "tta_pipeline", "custom_hooks")]
    # Loaders often share one pipeline, which must change once.
    for step in {id(step): step for step in dicts_in(roots)}.values():
        for field in _SIZE_FIELDS:
            if field in step:
                step[field] = scaled(step[field])


def _datasets(cfg: Config, loader: str) -> list[Any]:
    """The data sets that read files, inside any wrappers that repeat or mix them."""
    return [node for node in dicts_in(cfg.get(loader)) if "ann_file" in node]


def _set_metric(metric: Any, annotations: Path) -> None:
    kinds = metric.get("metric", "bbox")
    if set([kinds] if isinstance(kinds, str) else kinds) <= set(KINDS):
        kept = {field: metric[field] for field in _KEPT_METRIC_FIELDS if field in metric}
        metric.clear()
        metric.update(kept, type="cmt_dense.CocoMetric")
    metric["ann_file"] = str(annotations)
