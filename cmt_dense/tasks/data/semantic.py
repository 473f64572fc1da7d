"""Points a segmenter's config at a folder of images and masks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from cmt_dense.data.checks.masks import check_masks
from cmt_dense.data.dataset import Dataset
from cmt_dense.data.discovery import MASKS
from cmt_dense.data.formats import mask_folders
from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.labels.class_table import Classes, find_table, read_classes
from cmt_dense.data.labels.mask_classes import Survey, decide_labels, published_for, survey
from cmt_dense.data.labels.mask_labels import MOST_GUESSED_CLASSES, MaskCoding
from cmt_dense.data.labels.named_masks import NamedMask, size_of
from cmt_dense.data.names import match_class
from cmt_dense.data.problems import Problem, require_none_fatal
from cmt_dense.data.split import ListedSplit
from cmt_dense.errors import UserError
from cmt_dense.media.masks import IGNORED, read_contents, read_mask
from cmt_dense.runs.config_tree import datasets_in, dicts_in, type_name
from cmt_dense.runs.record import Setup
from cmt_dense.structures import Identities, Sample
from cmt_dense.tasks.data.base import Extent, TaskData
from cmt_dense.tasks.semantic import MASK_DATASET
from cmt_dense.tasks.wiring import (
    Metainfo,
    only_dataset,
    replace_datasets,
    retype,
    size_heads,
)

_SAMPLED_MASKS = 24
_MEASURED_SIDE = 1024
_MOST_PAIRS = 1000
_LEAST_THICKNESS = 2  # pixels
_LEAST_PIXELS = 32  # fewer of one value are a stray, or a smoothed edge


class MaskData(TaskData[ListedSplit[Pair]]):
    labels = MASKS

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

    def extent(self, dataset: Dataset[ListedSplit[Pair]]) -> Extent:
        pairs = dataset.splits["train"].read()
        thicknesses = defaultdict(list)
        for _, mask in pairs[:: len(pairs) // _SAMPLED_MASKS + 1]:
            with suppress(UserError):  # the checks report an unreadable mask
                for value, share in _thicknesses(mask).items():
                    thicknesses[value].append(share)
        usual = [np.median(shares) for shares in thicknesses.values() if len(shares) > 1]
        return super().extent(dataset)._replace(least_side=_LEAST_THICKNESS / min(usual, default=1))

    def training_samples(self, cfg: Config) -> tuple[Sequence[str], list[Sample]]:
        dataset = only_dataset(cfg, "train")
        if "classes" not in (dataset.get("metainfo") or {}):
            return (), []
        coding = MaskCoding.from_metainfo(dataset["metainfo"])
        pairs = self._split_read_by(dataset).read()
        pairs = pairs[:: len(pairs) // _MOST_PAIRS + 1]
        return coding.classes, [coding.sample(pair, size_of(pair.mask)) for pair in pairs]

    def identify(
        self, setup: Setup, classes: Sequence[str], files: Sequence[Path], data: Path | None
    ) -> Identities:
        """Adds each val mask's size, so that its photo is rotated just as `test` rotates it."""
        identities = super().identify(setup, classes, files, data)
        real = {file.resolve(): file for file in files}
        split = self.split_of(setup.cfg, "test")
        with suppress(UserError):
            if split:
                for image, mask in split.read():
                    if file := real.get(image.resolve()):
                        width, height = size_of(mask)
                        identities.known[file] = {"width": width, "height": height}
        return identities


def _thicknesses(mask: Path | NamedMask) -> dict[int, float]:
    """Returns how thick the regions of each value are, as a share of the mask's longer side."""
    if isinstance(mask, NamedMask):
        values = mask.numbers()
    else:
        values = read_mask(mask, as_colours=read_contents(mask).indices is None)
    side = max(values.shape)
    top, left = np.maximum(0, np.subtract(values.shape, _MEASURED_SIDE) // 2)
    values = values[top : top + _MEASURED_SIDE, left : left + _MEASURED_SIDE]
    found, numbers, areas = np.unique(values, return_inverse=True, return_counts=True)
    if len(found) > MOST_GUESSED_CLASSES:  # smoothed, so that every edge would count as thin
        return {}
    numbers = numbers.reshape(values.shape)
    edges = np.ones(len(found))
    for one, other in ((numbers[1:], numbers[:-1]), (numbers[:, 1:], numbers[:, :-1])):
        differs = one != other
        edges += np.bincount(np.concatenate([one[differs], other[differs]]), minlength=len(found))
    shares = 2 * areas / edges / side
    is_class = (areas >= _LEAST_PIXELS) & ((found != IGNORED) | (len(found) == 2))
    return dict(zip(found[is_class].tolist(), shares[is_class].tolist(), strict=True))


def use_masks(cfg: Config, dataset: Dataset[ListedSplit[Pair]], trained_on: Metainfo) -> None:
    splits = dataset.by_phase()
    flags = dataset.options
    own = datasets_in(cfg[f"{next(iter(splits))}_dataloader"])[:1]
    stated: Metainfo = next(
        (each.get("metainfo", {}) for each in own if each["type"] == MASK_DATASET), {}
    )
    metainfo = trained_on or stated
    known = MaskCoding.from_metainfo(metainfo) if metainfo.get("classes") else None
    given = read_classes(flags.class_words) if flags.class_words else None
    if trained_on and known and given is None:
        splits = {phase: _by_name_if_renumbered(split, known) for phase, split in splits.items()}
    labels = _decide(list(dict.fromkeys(splits.values())), given, flags.ignore_index, known)
    for phase, split in splits.items():
        fields = split.fields()
        replace_datasets(cfg, phase, type=MASK_DATASET, metainfo=labels.to_metainfo(), **fields)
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
    """Returns the split, set to match classes by name if its table numbers them differently."""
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
        return published  # skips a survey of 20,000 masks; --skip-image-check skips their check too
    found = Survey.joined(map(survey, pairs))
    require_none_fatal(found.problems)
    labels = decide_labels(splits[0].path, found, classes, ignore, known)
    require_none_fatal(labels.faults(found.counts(labels)))
    return labels
