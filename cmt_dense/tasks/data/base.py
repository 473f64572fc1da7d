"""Defines what differs between tasks in reading and checking a config's data."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self

from mmengine.config import Config

from cmt_dense.data.checks.scans import scan_images
from cmt_dense.data.dataset import Dataset
from cmt_dense.data.discovery import AnySplit, LabelKind
from cmt_dense.data.problems import Problem
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.media.images import read_header
from cmt_dense.runs.record import Note, Setup
from cmt_dense.structures import Identities, Sample
from cmt_dense.tasks.base import AnyTask
from cmt_dense.tasks.image_size import (
    SAMPLED_IMAGES,
    median_size,
    typical_size,
)
from cmt_dense.tasks.wiring import Metainfo, only_dataset

_MUCH_SHRUNK = 8


class Extent(NamedTuple):
    """The statistics of a training set from which an image size is chosen."""

    images: int
    typical: Size
    scored: int = 0  # the number of val images
    example: Path | None = None  # an image of the typical size
    needed_side: float = math.inf  # the longer side beyond which a larger image gains little
    sides: tuple[int, int] = (256, 1024)  # the smallest and largest side worth training at
    least_side: float = 0  # the longer side below which the thinnest labels vanish
    large_share: float = math.inf  # the share of the longer side that a large object spans

    @classmethod
    def of(cls, files: Sequence[Path], scored: int) -> Self:
        sizes = {}
        for file in files[:: len(files) // SAMPLED_IMAGES + 1]:
            with suppress(UserError):  # the checks report an unreadable image
                sizes[file] = read_header(file).displayed
        typical = median_size(sizes.values()) or (1, 1)
        example = next((file for file in sizes if sizes[file] == typical), None)
        return cls(len(files), typical, scored, example)


class TaskData(ABC, Generic[AnySplit]):
    """The part of a task that reads labels. It is separate because prediction can do without it."""

    labels: LabelKind[AnySplit]

    def __init__(self, task: AnyTask) -> None:
        self.task = task

    def suits(self, splits: Mapping[str, AnySplit]) -> bool:
        """Whether this task is the one to train on these splits, which hold its kind of labels."""
        return True

    @abstractmethod
    def use_data(self, cfg: Config, dataset: Dataset[AnySplit], trained_on: Metainfo) -> None:
        """Points the config's data sets and metrics at the data, and sizes its heads.

        The classes of `trained_on`, which a checkpoint gives, win over the data's own order.
        """

    def without_data(self, cfg: Config, phases: Sequence[str], trained_on: Metainfo) -> Path | None:
        """Prepares the config if there is no --data. May return a folder to treat as --data."""
        return None

    def use_test_dev(self, cfg: Config, folders: Sequence[Path], trained_on: Metainfo) -> None:
        """Points the test phase at COCO's test-dev, which one of `folders` must hold."""
        raise UserError(
            f"--split test-dev: is COCO's, for detectors, and this is a {self.task.noun}"
        )

    def results_to_write(self, cfg: Config) -> list[str]:
        """Returns the kinds of results that `test` writes if there are no labels to score."""
        return []

    def split_of(self, cfg: Config, phase: str) -> AnySplit | None:
        """Returns the split that a phase reads, or None if it reads a stock data set or several."""
        dataset = only_dataset(cfg, phase)
        return self._split_read_by(dataset) if dataset.get("type") == self.task.dataset else None

    @abstractmethod
    def _split_read_by(self, dataset: Any) -> AnySplit | None: ...

    @abstractmethod
    def check(self, setup: Setup, splits: Mapping[str, AnySplit], images: bool) -> list[Problem]:
        """Returns the problems in each phase's split. Images are decoded only if `images`."""

    def extent(self, dataset: Dataset[AnySplit]) -> Extent:
        """Returns the statistics of the data that the training plan needs."""
        return Extent.of(dataset.splits["train"].files(), len(dataset.splits["val"].files()))

    def size_warnings(self, setup: Setup) -> list[Note]:
        """Returns warnings about training images that are shrunk very much. It decodes them."""
        split = self.split_of(setup.cfg, "train")
        size = self.task.image_size(setup.cfg)
        if setup.record.tile or not (split and size):
            return []
        return [Note(text) for text in _shrinking_warnings(split.files(), size)]

    @abstractmethod
    def training_samples(self, cfg: Config) -> tuple[Sequence[str], list[Sample]]:
        """Returns the classes and the samples of the training split, which `split_of` knows."""

    def lift_filters(self, cfg: Config) -> None:
        """Removes the inherited filters that would keep images or labels from the loss."""

    def fit_to_data(self, setup: Setup, is_resumed: bool) -> None:
        """Adapts the model to the checked training set, and notes what it will miss."""

    def record_facts(self, setup: Setup, dataset: Any) -> None:
        """Records what prediction must know about the training set, so that it needs no data."""
        setup.record.typical_image = setup.record.tile or typical_size(dataset)

    def identify(
        self, setup: Setup, classes: Sequence[str], files: Sequence[Path], data: Path | None
    ) -> Identities:
        """Returns the ids and sizes that the labels of `data`, or of the run, give to `files`."""
        if data is not None:
            raise UserError("--data gives a detector's results their ids; this model needs none")
        return Identities(self.task.category_ids(setup.record, len(classes)))


def is_benchmark(cfg: Config) -> bool:
    """Whether a benchmark's config has that benchmark's classes, and so keeps its conventions."""
    if not (benchmark := cfg.get("benchmark")):
        return False
    phase = "train" if cfg.get("train_dataloader") else "test"
    classes = (only_dataset(cfg, phase).get("metainfo") or {}).get("classes")
    return not classes or (len(classes), classes[0]) == (benchmark["classes"], benchmark["first"])


def _shrinking_warnings(files: Sequence[Path], size: Sequence[int]) -> Iterator[str]:
    """Yields a warning if fitting some of the images to `size` would lose their small things."""
    sizes = {file: scan.header.displayed for file, scan in scan_images(files)[0].items()}
    factors = {file: max(max(s) / max(size), min(s) / min(size)) for file, s in sizes.items()}
    if shrunk := [file for file in factors if factors[file] >= _MUCH_SHRUNK]:
        worst = max(shrunk, key=factors.__getitem__)
        yield (
            f"{len(shrunk)} training image(s) are shrunk {_MUCH_SHRUNK} times or more. {worst} is "
            f"{sizes[worst][0]} by {sizes[worst][1]}, and is shrunk {factors[worst]:.0f} times. If "
            "small things in them matter, pass --tile to learn from windows at full resolution"
        )
