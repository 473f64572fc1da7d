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
from cmt_dense.flags.calling import takes
from cmt_dense.flags.commands import CheckOptions
from cmt_dense.flags.wording import worded
from cmt_dense.writing import writing_to

REPORT_FILE, SHEET_FILE = "report.txt", "samples.png"
_EXAMPLES_SHOWN = 20
# The tasks themselves know this too, but importing them takes PyTorch.
_LABELS_OF_TASK = {
    "detection": "objects",
    "instance": "objects",
    "semantic": "masks",
    "classification": "classes",
}


@dataclass(frozen=True, repr=False)
class Report:
    """What `check` found. Printing it gives the text that the command shows."""

    task: str  # "detection", "instance", "semantic" or "classification"
    classes: list[str]
    splits: dict[str, dict[str, int]]  # such as {"train": {"images": 7, "objects": 12}}
    problems: list[Problem]
    sheet: Image.Image | None  # samples with their labels drawn; None if none could be read
    summary: str  # the tables

    @property
    def errors(self) -> list[Problem]:
        """The problems that would stop `train` and `test`."""
        return [problem for problem in self.problems if problem.fatal]

    def __repr__(self) -> str:
        return self.text(_EXAMPLES_SHOWN)

    def text(self, examples: int | None = None) -> str:
        """With the first `examples` of each kind of problem, or with all."""
        parts = [self.summary]
        for is_fatal, title in ((True, "Errors, which stop train and test"), (False, "Warnings")):
            if chosen := [problem for problem in self.problems if problem.fatal == is_fatal]:
                parts.append(f"{title}\n{'-' * len(title)}\n{summarise(chosen, examples)}")
        return worded("\n\n".join(parts if self.problems else [*parts, "No problems found."]))


@takes(CheckOptions)
def check(options: CheckOptions) -> Report:
    """Reads a data set and reports on it, as `cmt-dense check` does.

    Faults in the labels and images are listed in the report, and not raised. Files are written
    only if `out` is given. The keywords are the command's flags.
    """
    report = _report(options)
    if options.out is not None:
        with writing_to(out := Path(options.out), "Pass --out DIR"):
            out.mkdir(parents=True, exist_ok=True)
            (out / REPORT_FILE).write_text(report.text() + "\n", encoding="utf-8")
            if report.sheet is not None:
                report.sheet.save(out / SHEET_FILE)
    return report


def _report(options: CheckOptions) -> Report:
    data, ignore = Path(options.data), options.ignore_index
    given = read_classes(options.class_words) if options.class_words else None
    kinds: dict[str, tuple[LabelKind, Callable[[Any], Description]]] = {
        "objects": (OBJECTS, objects.describe),
        "masks": (MASKS, lambda splits: masks.describe(splits, data, given, ignore)),
        "classes": (CLASSES, classes.describe),
    }
    kinds |= {task: kinds[labels] for task, labels in _LABELS_OF_TASK.items()}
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
    summary, problems = "\n\n".join([heading, *found.tables]), problems + found.problems
    problems = [each._replace(message=worded(each.message)) for each in dict.fromkeys(problems)]
    return Report(found.task, found.classes, found.counts, problems, found.sheet, summary)
