"""Holds a run's settings and metadata: everything besides its config and its weights."""

import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypedDict
from zipfile import BadZipFile

import numpy as np

from cmt_dense.data.files import DataSource
from cmt_dense.data.holdout import Holdout
from cmt_dense.media.header import Size
from cmt_dense.media.pixels import PLAIN, PixelRule
from cmt_dense.run_files import SEEN_FILE

if TYPE_CHECKING:  # the small install has no OpenMMLab
    from mmengine.config import Config


class RunSize(TypedDict):
    images: int
    processes: int


@dataclass
class RunRecord:
    """The settings of a run that are not part of OpenMMLab's config.

    Each field is stored as a top-level key of the config, so a config may also set it.
    """

    data_folder: str | None = None  # the first path of --data
    more_data: list[str] | None = None
    data_format: str | None = None  # --format
    data_classes: list[str] | None = None  # --classes, for objects
    data_unlabelled: str | None = None  # --unlabelled
    holdout: Holdout | None = None  # of the first batch of data that has one
    more_holdouts: list[Holdout] | None = None
    pixels: PixelRule = PLAIN
    tile: Size | None = None  # --tile
    run_size: RunSize | None = None
    typical_image: Size | None = None  # of the training set, so that prediction needs no data
    category_ids: list[int] | None = None  # by label, as the data's own files number them
    fitted_anchors: dict[str, Any] | None = None
    nms_iou: float | None = None  # raised for data whose objects overlap
    max_objects: int | None = None  # only a limit that the user set
    unsafe_augmentations: list[str] | None = None  # None if the data was not asked
    recipe_devices: int | None = None  # each step takes a batch for each, however many there are
    accumulate: int | None = None
    max_time: float | None = None  # seconds
    fills_time: bool | None = None  # the schedule was planned with more steps than may fit
    patience: int | None = None  # in evaluations
    plan: list[str] | None = None  # each choice that was made for the user, with its reason

    @classmethod
    def from_config(cls, values: Mapping[str, Any]) -> Self:
        known: dict[str, Any] = {name: values.get(name) for name in RECORD_KEYS}
        known["holdout"] = Holdout.from_config(known["holdout"])
        known["more_holdouts"] = [
            Holdout.from_config(h) for h in known["more_holdouts"] or ()
        ] or None
        known["tile"] = known["tile"] and tuple(known["tile"])
        known["pixels"] = PixelRule.from_config(known["pixels"])
        return cls(**known)

    def to_config(self) -> dict[str, Any]:
        stored = [each.to_config() for each in self.holdouts]
        values = vars(self) | {
            "holdout": next(iter(stored), None),
            "more_holdouts": stored[1:] or None,
        }
        values["pixels"] = self.pixels.to_config()
        return {k: v for k, v in values.items() if v is not None}

    def batches_per_step(self, processes: int) -> int:
        return self.recipe_devices or processes

    @property
    def holdouts(self) -> list[Holdout]:
        return [self.holdout, *(self.more_holdouts or ())] if self.holdout else []

    @property
    def data(self) -> DataSource | None:
        paths = (
            tuple(map(Path, [self.data_folder, *(self.more_data or ())]))
            if self.data_folder
            else ()
        )
        return (
            DataSource(
                paths, self.data_format, tuple(self.data_classes or ()), self.data_unlabelled
            )
            if paths
            else None
        )

    def set_data(self, data: DataSource | None, holdouts: Sequence[Holdout]) -> None:
        first, *others = [str(path.resolve()) for path in data.paths] if data else [None]
        self.data_folder = first
        self.more_data = list(filter(None, others)) or None
        self.data_format = data.format if data else None
        self.data_classes = list(data.classes) if data and data.classes else None
        self.data_unlabelled = data.unlabelled if data else None
        self.holdout = next(iter(holdouts), None)
        self.more_holdouts = list(holdouts[1:]) or None

    def over(self, other: Self) -> Self:
        """Returns a copy of this record, with its unset fields taken from `other`."""
        return replace(other, **{k: v for k, v in vars(self).items() if v not in (None, PLAIN)})


RECORD_KEYS = tuple(each.name for each in fields(RunRecord))


class Note(NamedTuple):
    """A message for the run's log, kept until that log exists."""

    text: str
    level: int = logging.WARNING
    is_caveat: bool = False  # it affects how to read the metrics, so it is printed last
    was_said: bool = False  # it was already printed, while the config was read
    is_shown: bool = False  # it is printed, although it is no warning


@dataclass
class Setup:
    """A config, with the record and the notes that a command gathers before running it."""

    cfg: "Config"
    record: RunRecord
    notes: list[Note] = field(default_factory=list)

    @classmethod
    def of(cls, cfg: "Config") -> Self:
        """Returns the setup of `cfg`, and moves the record's keys out of `cfg`."""
        values = {name: cfg.pop(name) for name in RECORD_KEYS if name in cfg}
        return cls(cfg, RunRecord.from_config(values))

    def stored(self) -> "Config":
        """Returns a copy of the config with the record's keys put back, as a run stores it."""
        whole = deepcopy(self.cfg)
        whole.update(self.record.to_config())
        return whole


class Progress(TypedDict, total=False):
    position: int  # the steps done in the current epoch
    seconds: float  # spent of --max-time
    left_out: int  # the steps skipped to keep to --max-time
    finished: bool
    best: dict[str, Any]  # only in best.pth


@dataclass(frozen=True)
class Facts:
    """What a checkpoint, a model file or an ONNX file says about the run that made it.

    A run from scratch has the defaults. Another program's checkpoint gives `metainfo` and `meta`.
    """

    source: str = ""  # the file
    metainfo: Mapping[str, Any] = field(default_factory=dict)  # `classes`, and how masks hold them
    record: RunRecord = field(default_factory=RunRecord)
    threshold: float | None = None  # the score that did best on validation
    # The config that it was trained with. That can name any function, so never build from it.
    cfg: "Config | None" = None
    recipe: str | None = None  # the name of that config
    # Only a checkpoint has these.
    meta: Mapping[str, Any] = field(default_factory=dict)  # mmengine's, with `iter` and `seed`
    progress: Progress = field(default_factory=Progress)
    # Only an exported file has these.
    task: str | None = None
    max_objects: int | None = None  # the most objects per image that its evaluation counted

    @property
    def is_exported(self) -> bool:
        return self.task is not None

    def training_thumbnails(self) -> np.ndarray | None:
        """Returns thumbnails of the weights' training images, or None if their file is unreadable.

        For weights that cmt-dense did not train, the array is empty.
        """
        if self.cfg is None:
            return np.empty(0)
        try:
            with np.load(Path(self.source).with_name(SEEN_FILE)) as stored:
                return stored["thumbnails"]
        except (OSError, ValueError, KeyError, EOFError, BadZipFile):
            return None
