"""Points a segmenter's config at a folder of images and masks."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.config import Config

from cmt_dense.data.class_table import Classes, read_classes
from cmt_dense.data.mask_classes import decide_labels, published_for
from cmt_dense.data.mask_folder import MaskSplit
from cmt_dense.data.mask_labels import Labels
from cmt_dense.data.mask_survey import Survey, survey
from cmt_dense.data.problems import require_none_fatal
from cmt_dense.engine.config_tree import datasets_in, dicts_in, type_name
from cmt_dense.engine.head_size import size_heads
from cmt_dense.errors import UserError

_DATASET = "cmt_dense.MaskFolderDataset"
_KEPT_DATASET_FIELDS = ("pipeline", "indices", "test_mode", "_scope_")
_REPLACED_METRICS = ("IoUMetric", "CityscapesMetric")


def use_masks(
    cfg: Config,
    splits: Mapping[str, MaskSplit],
    classes: Sequence[str] | None,
    ignore_index: int | None,
    trained_on: Mapping[str, Any],
) -> None:
    """`splits` is by phase."""
    datasets = {phase: datasets_in(cfg[f"{phase}_dataloader"]) for phase in splits}
    if not all(datasets.values()):
        raise UserError(f"--data: found no data set that reads files in {cfg.filename}")
    first = next(iter(datasets.values()))[0]
    metainfo = trained_on or (first.get("metainfo", {}) if first["type"] == _DATASET else {})
    known = Labels.from_metainfo(metainfo) if metainfo.get("classes") else None
    given = read_classes(classes) if classes else None
    labels = _decide(list(dict.fromkeys(splits.values())), given, ignore_index, known)

    for phase, split in splits.items():
        for dataset in datasets[phase]:
            kept = {field: dataset[field] for field in _KEPT_DATASET_FIELDS if field in dataset}
            dataset.clear()
            dataset.update(kept, type=_DATASET, data_root=str(split.folder), split=split.name)
            dataset.update(metainfo=labels.to_metainfo())
            if split.holdout:
                dataset.update(subset=split.subset())
        for step in dicts_in([cfg[f"{phase}_dataloader"], cfg.get("tta_pipeline")]):
            if type_name(step) == "LoadAnnotations":
                step.clear()
                step.update(type="cmt_dense.LoadMask")
        for metric in dicts_in(cfg.get(f"{phase}_evaluator")):
            if type_name(metric) in _REPLACED_METRICS:
                metric["type"] = "cmt_dense.IoUMetric"
    # LoadMask turns every ignored value into mmseg's default.
    for part in dicts_in([cfg.model, *(cfg.get(f"{phase}_evaluator") for phase in splits)]):
        part.pop("ignore_index", None)
        part.pop("seg_pad_val", None)
    size_heads(cfg, len(labels.classes))


def _decide(
    splits: list[MaskSplit], classes: Classes | None, ignore: int | None, known: Labels | None
) -> Labels:
    pairs = [split.read() for split in splits]
    if published := published_for(pairs[0][0], classes, ignore, known):
        return published  # without reading 20,000 masks, which --skip-image-check then spares
    found = Survey.joined(map(survey, pairs))
    require_none_fatal(found.problems)
    labels = decide_labels(splits[0].folder, found, classes, ignore, known)
    require_none_fatal(labels.faults(found.counts(labels.as_colours)))
    return labels
