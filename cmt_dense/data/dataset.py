"""A user's data, as one command reads it: its splits, and the files that they leave out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic

from cmt_dense.data.discovery import TWO_READINGS, AnySplit, Discovery, LabelKind, data_for, kind_of
from cmt_dense.data.files import DataSource, Unused
from cmt_dense.data.holdout import Holdout
from cmt_dense.data.names import SPLIT_NAMES, WHOLE
from cmt_dense.data.problems import Problem
from cmt_dense.data.split import Split
from cmt_dense.data.splitting import HoldoutOptions, choose_splits
from cmt_dense.data.unused_files import unused_files
from cmt_dense.errors import UserError
from cmt_dense.options.commands import DataOptions, LabelOptions

_TRAINING = {"train": "train", "val": "val"}


@dataclass(frozen=True)
class Dataset(Generic[AnySplit]):
    """The labelled images under the paths of --data. Each command makes one and passes it on.

    The files are read on first use, so that a folder that only a stock data set can read, such as
    CIFAR's, is left alone.
    """

    source: DataSource
    kind: LabelKind[AnySplit]
    options: LabelOptions
    holdout: HoldoutOptions
    # The split that each phase of a run ("train", "val" or "test") reads.
    phases: Mapping[str, str] = field(default_factory=_TRAINING.copy)

    @cached_property
    def discovery(self) -> Discovery[AnySplit]:
        return self.kind.search(self.source)

    @cached_property
    def splits(self) -> dict[str, AnySplit]:
        """The splits by name. Where the data has no val split, images are held out to make one."""
        found = self.discovery.splits
        is_training = "train" in self.phases
        wanted = {*self.phases.values(), WHOLE, *(() if "val" in found else ["train"])}
        if self.source.unlabelled is None:
            _require_mostly_labelled(split for name, split in found.items() if name in wanted)
        return choose_splits(self.source, found, self.phases.values(), self.holdout, is_training)

    @property
    def is_read(self) -> bool:
        return "splits" in vars(self)

    @property
    def holdouts(self) -> list[Holdout]:
        return next(filter(None, (split.holdouts for split in self.by_phase().values())), [])

    def by_phase(self) -> dict[str, AnySplit]:
        return {phase: self.splits[name] for phase, name in self.phases.items()}

    def all_splits(self) -> tuple[dict[str, AnySplit], list[Problem]]:
        """Returns the splits that training would use or, if that fails, those found and why."""
        try:
            return {name: self.splits[name] for name in SPLIT_NAMES if name in self.splits}, []
        except _MostlyUnlabelled as error:
            return self.discovery.splits, [Problem(TWO_READINGS, str(error), fatal=True)]
        except UserError as error:
            return self.discovery.splits, [Problem("Splits that train could not use", str(error))]

    def unused_files(self) -> tuple[list[Unused], list[Problem]]:
        """Returns each image and label file that no split uses, and the warnings about them."""
        return unused_files(self.kind, self.discovery)


class _MostlyUnlabelled(UserError):
    pass


def _require_mostly_labelled(splits: Iterable[Split]) -> None:
    """A few images without a label file are usual, as backgrounds. Many may be work to do."""
    for split in splits:
        for batch in (type(split)((each,)) for each in split.batches):
            if (bare := batch.unlabelled()) and 2 * len(bare) > len(batch.files()):
                raise _MostlyUnlabelled(
                    f"{batch}: {len(bare)} of its {len(batch.files())} images have no label file, "
                    f"such as {bare[0].name}. If they show nothing, pass --unlabelled empty. If "
                    "nobody has labelled them yet, pass --unlabelled skip"
                )


def load_dataset(options: DataOptions, task: str | None = None) -> Dataset[Any]:
    """Finds the data for a command that has no config. Without `task`, the labels decide it."""
    kind = kind_of(options.paths, options, task)
    holdout = HoldoutOptions(options.split_seed, options.val_share, options.group)
    dataset = Dataset(data_for(kind, options.paths, options), kind, options, holdout)
    dataset.discovery  # noqa: B018 (raises now if there are no such labels)
    return dataset
