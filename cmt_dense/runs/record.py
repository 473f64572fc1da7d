"""What a run knows about itself, besides its config."""

import logging
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self, TypedDict

from mmengine.config import Config

from cmt_dense.data.media.images import Size
from cmt_dense.data.splits.holdout import Holdout


class RunSize(TypedDict):
    images: int
    processes: int


@dataclass
class RunRecord:
    """Each field is stored as a top-level key of the config, so a config may also set it."""

    data_folder: str | None = None  # --data
    holdout: Holdout | None = None
    run_size: RunSize | None = None
    typical_image: Size | None = None  # of the training set, so that prediction needs no data
    category_ids: list[int] | None = None  # by label, as the data's own files number them
    fitted_anchors: dict[str, Any] | None = None
    accumulate: int | None = None
    max_time: float | None = None  # seconds
    patience: int | None = None  # evaluations

    @classmethod
    def from_config(cls, values: Mapping[str, Any]) -> Self:
        known: dict[str, Any] = {name: values.get(name) for name in RECORD_KEYS}
        return replace(cls(**known), holdout=Holdout.from_config(known["holdout"]))

    def to_config(self) -> dict[str, Any]:
        values = vars(self) | {"holdout": self.holdout and self.holdout.to_config()}
        return {k: v for k, v in values.items() if v is not None or k in _STORED_EVEN_IF_NONE}

    def over(self, other: Self) -> Self:
        """With what this one lacks taken from `other`."""
        return replace(other, **{k: v for k, v in vars(self).items() if v is not None})


RECORD_KEYS = tuple(each.name for each in fields(RunRecord))
_STORED_EVEN_IF_NONE = ("holdout", "typical_image", "category_ids")


class Note(NamedTuple):
    """For the run's log, which does not exist yet."""

    text: str
    level: int = logging.WARNING
    is_caveat: bool = False  # a reader of the run's figures must know it, so it is said last
    was_said: bool = False  # on the console, as the config was read


@dataclass
class Setup:
    """A config, and what a command has learned on the way to running it."""

    cfg: Config
    record: RunRecord
    notes: list[Note] = field(default_factory=list)

    @classmethod
    def of(cls, cfg: Config) -> Self:
        """Moves the record's keys out of `cfg`."""
        values = {name: cfg.pop(name) for name in RECORD_KEYS if name in cfg}
        return cls(cfg, RunRecord.from_config(values))

    def stored(self) -> Config:
        whole = deepcopy(self.cfg)
        whole.update(self.record.to_config())
        return whole
