"""`cmt-dense check`: what a data set holds, and what is wrong with it."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from cmt_dense.data.cache import reading_once
from cmt_dense.data.checks import classes, masks, objects
from cmt_dense.data.checks.description import Description
from cmt_dense.data.checks.images import shared_groups
from cmt_dense.data.checks.scans import measure_pixels, pixel_problems
from cmt_dense.data.dataset import load_dataset
from cmt_dense.data.discovery import CLASSES, MASKS, OBJECTS, LabelKind
from cmt_dense.data.files import Unused
from cmt_dense.data.guesses import scored_guesses
from cmt_dense.data.labels.class_table import read_classes
from cmt_dense.data.problems import Problem, printable, summarise
from cmt_dense.data.split import Split
from cmt_dense.errors import UserError
from cmt_dense.files import OutputFolder
from cmt_dense.media.pixels import PLAIN, PixelRule
from cmt_dense.options.commands import CheckOptions
from cmt_dense.options.wording import takes, worded

REPORT_FILE = "report.txt"
JSON_FILE = "report.json"
SHEET_FILE = "samples.png"
_EXAMPLES_SHOWN = 20


@dataclass(frozen=True, repr=False)
class Report:
    """What `check` found. Printing it gives the text that the command shows."""

    task: str  # "detection", "instance", "semantic" or "classification"
    classes: list[str]
    splits: dict[str, dict[str, int]]  # such as {"train": {"images": 7, "objects": 12}}
    unused: list[Unused]  # each image and label file that no split uses, with the reason
    problems: list[Problem]
    formats: list[str]
    files: dict[str, list[Path]]  # the images of each split
    pixels: PixelRule
    sheet: Image.Image | None  # samples with their labels drawn; None if none could be read
    summary: str  # the tables

    @property
    def errors(self) -> list[Problem]:
        """The problems that would stop `train` and `test`."""
        return [problem for problem in self.problems if problem.fatal]

    def __repr__(self) -> str:
        return self.text(_EXAMPLES_SHOWN)

    def text(self, examples: int | None = None) -> str:
        """Returns the report as text, with the first `examples` of each kind of problem, or all."""
        parts = [self.summary]
        for is_fatal, title in ((True, "Errors, which stop train and test"), (False, "Warnings")):
            if chosen := [problem for problem in self.problems if problem.fatal == is_fatal]:
                parts.append(f"{title}\n{'-' * len(title)}\n{summarise(chosen, examples)}")
        return worded("\n\n".join(parts if self.problems else [*parts, "No problems found."]))

    def to_json(self) -> dict[str, Any]:
        """Returns the contents of report.json."""
        return {
            "task": self.task,
            "formats": self.formats,
            "classes": self.classes,
            "splits": self.splits,
            "bands": [band + 1 for band in self.pixels.bands] or None,
            "intensity_ranges": list(map(list, self.pixels.ranges)) or None,
            "unused": [{"path": str(path), "reason": reason} for path, reason in self.unused],
            "problems": [
                {"kind": each.kind, "message": each.message, "fatal": each.fatal}
                for each in self.problems
            ],
            "files": {name: list(map(str, files)) for name, files in self.files.items()},
        }


@takes(CheckOptions)
def check(options: CheckOptions) -> Report:
    """Reads a data set and reports on it, as `cmt-dense check` does.

    `data` is a folder, a label file, or a list of them. Faults in the labels and images are listed
    in the report, and not raised. Files are written only if `out` is given. The keywords are the
    command's flags.
    """
    output = None if options.out is None else OutputFolder(options.out)
    if output is not None:
        output.require_replaceable(REPORT_FILE, JSON_FILE, SHEET_FILE)
    with reading_once():
        report = _report(options)
    if output is not None:
        with output.staging() as folder:
            (folder / REPORT_FILE).write_text(report.text() + "\n", encoding="utf-8")
            (folder / JSON_FILE).write_text(json.dumps(report.to_json(), indent=1) + "\n")
            if report.sheet is not None:
                report.sheet.save(folder / SHEET_FILE)
    return report


def _report(options: CheckOptions) -> Report:
    dataset = load_dataset(options, options.task)
    splits, problems = dataset.all_splits()
    files = _files_of(splits)
    trained = files.get("train") or next(iter(files.values()), [])
    rule = PLAIN
    try:
        rule = measure_pixels(trained, options.bands)
        problems += pixel_problems(rule, (file for listed in files.values() for file in listed))
    except UserError as error:
        problems.append(Problem("Bands that cannot be used", str(error), fatal=True))
    found = _describer(dataset.kind, options)(splits, rule)
    unused, leftovers = dataset.unused_files()
    problems += found.problems + leftovers
    for name in files.keys() & {"val", "test"}:
        problems += scored_guesses(splits[name])
    problems += shared_groups(files.get("train", ()), files.get("val", ()), options.group)
    formats = list(dict.fromkeys(b.format.name for s in splits.values() for b in s.batches))
    heading = f"{printable(str(dataset.source))}: {' and '.join(formats)}{found.contents}."
    if "val" in splits and (drawn := splits["val"].holdouts):
        subject = "It has" if len(drawn) == len(splits["val"].batches) else "Part of it has"
        heading += f" {subject} no val split, so train sets one aside, with seed {drawn[0].seed}."
    heading += f" {rule.describe()}." if rule != PLAIN else ""
    summary = "\n\n".join([heading, *found.tables])
    problems = [each._replace(message=worded(each.message)) for each in dict.fromkeys(problems)]
    facts = (found.task, found.classes, found.counts, unused, problems, formats, files, rule)
    return Report(*facts, found.sheet, summary)


def _files_of(splits: Mapping[str, Split]) -> dict[str, list[Path]]:
    files = {}
    for name, split in splits.items():
        with suppress(UserError):  # `describe` reports this error
            files[name] = [file for file in split.files() if os.path.isfile(file)]  # noqa: PTH113
    return files


def _describer(kind: LabelKind, options: CheckOptions) -> Callable[[Any, PixelRule], Description]:
    def describe_masks(splits: Any, rule: PixelRule) -> Description:
        given = read_classes(options.class_words) if options.class_words else None
        return masks.describe(splits, rule, given, options.ignore_index)

    describers: dict[LabelKind, Callable[[Any, PixelRule], Description]] = {
        OBJECTS: objects.describe,
        MASKS: describe_masks,
        CLASSES: classes.describe,
    }
    return describers[kind]
