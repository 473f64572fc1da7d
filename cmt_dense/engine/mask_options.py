"""Points a segmenter's config at a folder of images and masks."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.logging import print_log

from cmt_dense.data.mask_folder import Pair, find_pairs, survey
from cmt_dense.data.mask_labels import Labels, choose_labels, published_labels, read_classes
from cmt_dense.engine.config_tree import datasets_in, dicts_in, type_name
from cmt_dense.engine.head_size import size_heads
from cmt_dense.errors import UserError

_DATASET = "cmt_dense.MaskFolderDataset"
_KEPT_DATASET_FIELDS = ("pipeline", "indices", "test_mode", "_scope_")
_REPLACED_METRICS = ("IoUMetric", "CityscapesMetric")


def use_masks(
    cfg: Config,
    folder: Path,
    splits: Mapping[str, str],
    classes: Sequence[str] | None,
    ignore_index: int | None,
    trained_on: Mapping[str, Any],
) -> None:
    datasets = {phase: datasets_in(cfg[f"{phase}_dataloader"]) for phase in splits}
    if not all(datasets.values()):
        raise UserError(f"--data: found no data set that reads files in {cfg.filename}")
    first = next(iter(datasets.values()))[0]
    metainfo = trained_on or (first.get("metainfo", {}) if first["type"] == _DATASET else {})
    known = Labels.from_metainfo(metainfo) if metainfo.get("classes") else None

    pairs = [pair for split in dict.fromkeys(splits.values()) for pair in find_pairs(folder, split)]
    labels = _decide(pairs, read_classes(classes) if classes else None, ignore_index, known)

    for phase, split in splits.items():
        for dataset in datasets[phase]:
            kept = {field: dataset[field] for field in _KEPT_DATASET_FIELDS if field in dataset}
            dataset.clear()
            dataset.update(kept, type=_DATASET, data_root=str(folder.resolve()), split=split)
            dataset.update(metainfo=labels.to_metainfo())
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
    pairs: list[Pair], classes: list[str] | int | None, ignore: int | None, known: Labels | None
) -> Labels:
    """The flags come first, then a published set's own labels, the model's, and the masks'."""
    published = published_labels(pairs[0])
    fits_model = published and len((known or published).classes) == len(published.classes)
    if published and fits_model and classes is None and ignore in (None, published.ignored[0]):
        return published  # without reading 20,000 masks; LoadMask still checks each

    found = survey(pairs)
    if known and classes in (None, len(known.classes)):
        if ignore is None or ignore in known.ignored:
            known.check(found)
            return known
        classes = list(known.classes)
    labels = choose_labels(found, classes, ignore)
    if ignore is not None and ignore < labels.values[-1] and labels.values[-1] not in found:
        print_log(
            f"No mask holds {labels.values[-1]}, the value of {labels.classes[-1]!r}. If --classes "
            f"also names the ignored label {ignore}, leave that name out",
            "current",
            level=logging.WARNING,
        )
    if known and sorted(known.classes) == sorted(labels.classes):
        values = dict(zip(labels.classes, labels.values, strict=True))
        return replace(
            labels, classes=known.classes, values=tuple(values[n] for n in known.classes)
        )
    return labels
