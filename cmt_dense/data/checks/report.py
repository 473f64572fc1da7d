"""`cmt-dense check`: what a data set holds, and what is wrong with it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from cmt_dense.data.checks import classes, masks, objects
from cmt_dense.data.checks.description import Description
from cmt_dense.data.files import SPLIT_NAMES
from cmt_dense.data.labels.class_table import read_classes
from cmt_dense.data.once import reading_once
from cmt_dense.data.problems import Problem, printable, summarise
from cmt_dense.data.splits.choice import HoldoutOptions, choose_splits
from cmt_dense.data.splits.finding import CLASSES, MASKS, OBJECTS, LabelKind, find_any
from cmt_dense.errors import UserError
from cmt_dense.flags.commands import CheckOptions


@dataclass(frozen=True)
class Report:
    summary: str
    problems: list[Problem]
    sheet: Image.Image | None

    def text(self, examples: int | None = None) -> str:
        """With the first `examples` of each kind of problem, or with all."""
        parts = [self.summary]
        for is_fatal, title in ((True, "Errors, which stop train and test"), (False, "Warnings")):
            if chosen := [problem for problem in self.problems if problem.fatal == is_fatal]:
                parts.append(f"{title}\n{'-' * len(title)}\n{summarise(chosen, examples)}")
        return "\n\n".join(parts if self.problems else [*parts, "No problems found."])


def check_data(options: CheckOptions) -> Report:
    data, ignore = Path(options.data), options.ignore_index
    given = None if options.classes is None else read_classes(options.classes)
    kinds: dict[str, tuple[LabelKind, Callable[[Any], Description]]] = {
        "objects": (OBJECTS, objects.describe),
        "masks": (MASKS, lambda splits: masks.describe(splits, data, given, ignore)),
        "classes": (CLASSES, classes.describe),
    }
    name = options.task or ("masks" if (given, ignore) != (None, None) else None)
    tried = dict([kinds[name]] if name else kinds.values())
    with reading_once():
        kind, splits = find_any(data, list(tried))
        problems = []
        holdout = HoldoutOptions(options.split_seed, options.val_share)
        try:
            chosen = choose_splits(data, splits, ("train", "val"), holdout, is_training=True)
            splits = {name: chosen[name] for name in SPLIT_NAMES if name in chosen}
        except UserError as error:
            problems.append(Problem("Splits that train could not use", str(error)))
        found = tried[kind](splits)
    heading = f"{printable(str(data))}: {next(iter(splits.values())).format.name}{found.contents}."
    if "val" in splits and (drawn := splits["val"].holdout):
        heading += f" It has no val split, so train sets one aside, with seed {drawn.seed}."
    return Report("\n\n".join([heading, *found.tables]), problems + found.problems, found.sheet)
