"""A class for each pixel."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.structures import PixelData

from cmt_dense.compat import install_for_mmseg
from cmt_dense.data.checks.masks import check_masks
from cmt_dense.data.dataset import Dataset
from cmt_dense.data.discovery import MASKS
from cmt_dense.data.formats import mask_folders
from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.labels.class_table import Classes, find_table, read_classes
from cmt_dense.data.labels.mask_classes import Survey, decide_labels, published_for, survey
from cmt_dense.data.labels.mask_labels import MaskCoding
from cmt_dense.data.labels.named_masks import size_of
from cmt_dense.data.names import match_class, object_classes
from cmt_dense.data.problems import Problem, require_none_fatal
from cmt_dense.data.split import ListedSplit
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.runs.config_tree import datasets_in, dicts_in, type_name
from cmt_dense.runs.record import Setup
from cmt_dense.structures import Segmentation, Tile
from cmt_dense.tasks.base import Arrays, Figure, Step, Task
from cmt_dense.tasks.identities import Identities
from cmt_dense.tasks.image_size import scale_pipelines
from cmt_dense.tasks.merge_tiles import join_labels, label_pixels
from cmt_dense.tasks.wiring import (
    LABEL_READERS,
    Metainfo,
    only_dataset,
    replace_datasets,
    retype,
    size_heads,
)

DATASET = "cmt_dense.MaskFolderDataset"

_MOST_LOGITS = 2**27  # mmseg enlarges every class's logits to the image's size
_POOLING_HEADS = ("PSPHead", "UPerHead", "APCHead", "DMHead", "ANNHead")
_FIGURES = (
    Figure("mIoU", "mIoU", "mIoU"),
    Figure("mAcc", "mean accuracy"),
    Figure("aAcc", "pixel accuracy", "pixel accuracy"),
)
_OUTPUTS = {"labels": {0: "height", 1: "width"}}


def use_masks(cfg: Config, dataset: Dataset[ListedSplit[Pair]], trained_on: Metainfo) -> None:
    splits = dataset.by_phase()
    flags = dataset.options
    own = datasets_in(cfg[f"{next(iter(splits))}_dataloader"])[:1]
    stated: Metainfo = next(
        (each.get("metainfo", {}) for each in own if each["type"] == DATASET), {}
    )
    metainfo = trained_on or stated
    known = MaskCoding.from_metainfo(metainfo) if metainfo.get("classes") else None
    given = read_classes(flags.class_words) if flags.class_words else None
    if trained_on and known and given is None:
        splits = {phase: _by_name_if_renumbered(split, known) for phase, split in splits.items()}
    labels = _decide(list(dict.fromkeys(splits.values())), given, flags.ignore_index, known)
    for phase, split in splits.items():
        fields = split.fields()
        replace_datasets(cfg, phase, type=DATASET, metainfo=labels.to_metainfo(), **fields)
        for step in dicts_in([cfg[f"{phase}_dataloader"], cfg.get("tta_pipeline")]):
            if type_name(step) == "LoadAnnotations":
                step.clear()
                step.update(type="cmt_dense.LoadMask")
        metrics = cfg.get(f"{phase}_evaluator")
        retype(metrics, ("IoUMetric", "CityscapesMetric"), "cmt_dense.IoUMetric")
    # LoadMask turns every ignored value into mmseg's default.
    for part in dicts_in([cfg.model, *(cfg.get(f"{phase}_evaluator") for phase in splits)]):
        part.pop("ignore_index", None)
        part.pop("seg_pad_val", None)
    size_heads(cfg, len(labels.classes))


def _by_name_if_renumbered(split: ListedSplit[Pair], known: MaskCoding) -> ListedSplit[Pair]:
    """For masks whose own table gives the model's classes other values than its training did."""
    table = find_table(split.path) if len(split.batches) == 1 and split.path.is_dir() else None
    if table is None or not all(match_class(name, known.classes) for name in table.names):
        return split
    theirs = (
        table.colours if known.as_colours else None if table.colours else range(len(table.names))
    )
    if [known.value_of(name) for name in table.names] == list(theirs or ()):
        return split
    return ListedSplit((replace(split.batches[0], by_name=True),))


def _decide(
    splits: list[ListedSplit[Pair]],
    classes: Classes | None,
    ignore: int | None,
    known: MaskCoding | None,
) -> MaskCoding:
    pairs = [split.read() for split in splits]
    if published := published_for(pairs[0][0], classes, ignore, known):
        return published  # without reading 20,000 masks, which --skip-image-check then spares
    found = Survey.joined(map(survey, pairs))
    require_none_fatal(found.problems)
    labels = decide_labels(splits[0].path, found, classes, ignore, known)
    require_none_fatal(labels.faults(found.counts(labels)))
    return labels


class Segmenting(Task[Segmentation, ListedSplit[Pair]]):
    name, noun, scope, labels, dataset = "semantic", "segmenter", "mmseg", MASKS, DATASET
    metric, recipe = "cmt_dense.IoUMetric", "light_seg_cmt_n_small"
    pretrained_recipe = "light_seg_cmt_micro"
    headlines = (_FIGURES,)
    prediction, outputs, unit = Segmentation, _OUTPUTS, "pixels"

    def claims(self, cfg: Config, model: Any) -> bool:
        return "decode_head" in model

    def patch_library(self) -> None:
        install_for_mmseg()

    def obstacle_on_mps(self, cfg: Config) -> str | None:
        if any("pool_scales" in p or type_name(p) in _POOLING_HEADS for p in dicts_in(cfg.model)):
            return "mps cannot pool a map to a size that does not divide it, as this head does"
        return super().obstacle_on_mps(cfg)

    def use_data(
        self, cfg: Config, dataset: Dataset[ListedSplit[Pair]], trained_on: Metainfo
    ) -> None:
        use_masks(cfg, dataset, trained_on)

    def _split_read_by(self, dataset: Any) -> ListedSplit[Pair]:
        return ListedSplit.from_config(mask_folders.FORMAT, **dataset)

    def check(
        self, setup: Setup, splits: Mapping[str, ListedSplit[Pair]], images: bool
    ) -> list[Problem]:
        metainfo = only_dataset(setup.cfg, next(iter(splits))).get("metainfo") or {}
        labels = MaskCoding.from_metainfo(metainfo) if "classes" in metainfo else None
        return check_masks(splits, labels, images)

    def set_image_size(self, cfg: Config, size: Sequence[int]) -> None:
        scale_pipelines(cfg, size, by_short_side=True)

    def flip_tta(self, cfg: Config, steps: list[Step], pack: Step) -> tuple[Step, list[Step]]:
        # Predictions are mirrored back, so the labels must be read after the mirroring.
        readers = [step for step in steps if type_name(step) in LABEL_READERS]
        return {"type": "SegTTAModel"}, [*readers, pack]

    def output_files(self, out: str, images: Sequence[Path]) -> tuple[Path, list[str]]:
        return Path(out), [f"{image.stem}.png" for image in images]

    def keep_output(self, cfg: Config, out: str, folder: Path) -> None:
        next(dicts_in(cfg.test_evaluator))["output_dir"] = str(folder)

    def pictures_folder(self, log_dir: str, show_dir: str) -> Path:
        return Path(show_dir, "vis_data", "vis_image")

    def show_with(self, runner: Any, hook: Any, folder: Path | None) -> None:
        hook.draw = True
        hook.interval = 1
        if folder and (backend := runner.visualizer.get_backend("LocalVisBackend")):
            backend._img_save_dir = str(folder.resolve())

    def limit_memory(self, cfg: Config, classes: int, packed: dict[str, Any]) -> None:
        if classes * math.prod(packed["data_samples"].ori_shape) > _MOST_LOGITS:
            packed["data_samples"].set_metainfo({"ori_shape": packed["inputs"].shape[1:]})

    def batch_key(self, packed: dict[str, Any]) -> Hashable:
        """mmseg logs a warning for each batch of images that were of different sizes."""
        return packed["inputs"].shape, tuple(packed["data_samples"].ori_shape)

    def read(
        self, sample: Any, size: Size, classes: Sequence[str], model: Any, is_tile: bool
    ) -> Segmentation:
        logits = sample.seg_logits.data.float()
        if len(logits) == 1:  # of a binary head, whose probability this already is
            logits = torch.cat([torch.full_like(logits, model.decode_head.threshold), logits])
        return label_pixels(logits, size, classes, rated=is_tile)

    def join_tiles(self, views: Iterable[tuple[Tile, Segmentation]], size: Size) -> Segmentation:
        return join_labels(views, size)

    def labelled_sample(self, record: dict[str, Any], size: Size) -> Any:
        from mmseg.structures import SegDataSample

        sample = SegDataSample(metainfo={"img_path": record["img_path"], "ori_shape": size[::-1]})
        truth = record["labels"].read(record["mask"])
        sample.gt_sem_seg = PixelData(data=torch.from_numpy(truth)[None])
        return sample

    def fill(self, sample: Any, found: Segmentation) -> None:
        sample.pred_sem_seg = PixelData(data=torch.from_numpy(found.labels)[None])

    def classes_to_label(self, classes: Sequence[str], form: str) -> list[str]:
        return list(classes) if form == "masks" else object_classes(classes)

    def identify(
        self, setup: Setup, classes: Sequence[str], files: Sequence[Path], data: Path | None
    ) -> Identities:
        """A photo of the run's val split is turned as its mask says, as `test` turns it."""
        identities = super().identify(setup, classes, files, data)
        real, split = {file.resolve(): file for file in files}, self.split_of(setup.cfg, "test")
        with suppress(UserError):
            for image, mask in split.read() if split else ():
                if file := real.get(image.resolve()):
                    width, height = size_of(mask)
                    identities.known[file] = {"width": width, "height": height}
        return identities

    def read_exported(self, found: Arrays, size: Size, classes: Sequence[str]) -> Segmentation:
        return Segmentation(classes, found["labels"].astype(np.min_scalar_type(len(classes))))

    def agreement(self, found: Arrays, sample: Any) -> tuple[int, int]:
        return (found["labels"] == sample.pred_sem_seg.data[0].numpy()).sum(), found["labels"].size
