"""From a command's flags to the splits that training would use, with no config at hand."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from cmt_dense.data.discovery import KINDS, MASKS, OBJECTS, DataSource, LabelKind, find_any
from cmt_dense.data.labels.class_table import ClassTable, read_classes
from cmt_dense.data.names import SPLIT_NAMES
from cmt_dense.data.problems import Problem
from cmt_dense.data.splitting import HoldoutOptions, choose_splits
from cmt_dense.errors import UserError
from cmt_dense.options.commands import DataOptions, LabelOptions


class Reading(NamedTuple):
    data: DataSource
    kind: LabelKind
    splits: dict[str, Any]
    problems: list[Problem]


def read_for_training(options: DataOptions, task: str | None) -> Reading:
    kind = kind_of(options.paths, options, task)
    data, problems = data_for(kind, options.paths, options), []
    splits = kind.find(data)
    holdout = HoldoutOptions(options.split_seed, options.val_share, options.group)
    try:
        chosen = choose_splits(data, splits, ("train", "val"), holdout, is_training=True)
        splits = {name: chosen[name] for name in SPLIT_NAMES if name in chosen}
    except UserError as error:
        problems.append(Problem("Splits that train could not use", str(error)))
    return Reading(data, kind, splits, problems)


def kind_of(paths: Sequence[Path], options: LabelOptions, task: str | None) -> LabelKind:
    data = DataSource(tuple(paths), options.format)
    if task is not None:
        return find_any(data, [KINDS[task]])
    if options.format == MASKS.formats[0].key or options.ignore_index is not None:
        return find_any(data, [MASKS])
    if options.classes is not None:
        return OBJECTS if _is_nameless(data) else find_any(data, [MASKS])
    return find_any(data)


def data_for(kind: LabelKind, paths: Sequence[Path], options: LabelOptions) -> DataSource:
    """--classes names the classes of objects only where their labels do not."""
    data = DataSource(tuple(paths), options.format)
    if kind is MASKS or (options.classes, options.ignore_index) == (None, None):
        return data
    if kind is not OBJECTS or options.ignore_index is not None or not _is_nameless(data):
        raise UserError(
            "--classes and --ignore-index describe the masks of semantic segmentation. "
            f"{data} is read as another kind of labels, which name their classes"
        )
    words = options.class_words or []
    is_one_name = len(words) == 1 and not re.search(r",|\.(txt|csv|names)$", words[0], re.I)
    given = words if is_one_name else read_classes(words)
    names = given.names if isinstance(given, ClassTable) else given
    return data._replace(classes=tuple(cast("Sequence[str]", names)))


def _is_nameless(data: DataSource) -> bool:
    with suppress(UserError):
        batches = (batch for split in OBJECTS.find(data).values() for batch in split.batches)
        return any(batch.parse().is_nameless() for batch in batches)
    return False
