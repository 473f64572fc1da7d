"""Runs the checks of `cmt-dense check` on the data that a config reads."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from cmt_dense.data.checks.bands import pixel_problems
from cmt_dense.data.checks.leaks import LEAK, shared_groups
from cmt_dense.data.problems import Problem, require_none_fatal, summarise
from cmt_dense.engine.options.data import require_data
from cmt_dense.runs.record import Note, Setup
from cmt_dense.tasks import task_of
from cmt_dense.writing import write_atomically

SPLIT_FILE = "split.json"


LEAKED = Note(
    "The model was trained on some val images, so these figures are too good", is_caveat=True
)


def check_config_data(setup: Setup, phases: Sequence[str], images: bool = True) -> None:
    """Raises for what would stop the run, or spoil it. Stock data sets are left to themselves."""
    require_data(setup, phases)
    task = task_of(setup.cfg)
    splits = {phase: split for phase in phases if (split := task.split_of(setup.cfg, phase))}
    problems = task.check(setup, splits, images) if splits else []
    require_none_fatal(problems)
    holdouts = [each for split in splits.values() for each in split.holdouts]
    if splits.keys() >= {"train", "val"}:
        pattern = holdouts[0].group if holdouts else None
        problems += shared_groups(splits["train"].files(), splits["val"].files(), pattern)
    _note(setup, problems)
    if any(problem.kind == LEAK for problem in problems):
        setup.notes.append(LEAKED)
    if holdouts:
        text = (
            "The data has no val split, so some images are set aside for it, by seed "
            f"{holdouts[0].seed}. The run's {SPLIT_FILE} lists them"
        )
        setup.notes.append(Note(text, logging.INFO))


def check_pixels(setup: Setup, phases: Sequence[str], images: bool) -> None:
    """Holds the images to the bands and the intensity range of the run."""
    splits = filter(None, (task_of(setup.cfg).split_of(setup.cfg, phase) for phase in phases))
    files = [file for split in splits for file in split.files()] if images else []
    require_none_fatal(problems := pixel_problems(setup.record.pixels, files))
    _note(setup, problems)


def _note(setup: Setup, problems: Sequence[Problem]) -> None:
    if problems:
        setup.notes.append(Note(f"The data needs a look.\n{summarise(problems)}"))


def write_split(setup: Setup, folder: Path) -> None:
    """For people. The commands go by the holdout in the record."""
    cfg, record = setup.cfg, setup.record
    splits = {phase: task_of(cfg).split_of(cfg, phase) for phase in ("train", "val")}
    if record.holdout and record.data and all(splits.values()):
        root = Path(os.path.commonpath(record.data.paths))
        root = root if root.is_dir() else root.parent
        names = {
            phase: [str(file).removeprefix(f"{root}/") for file in split.files()]
            for phase, split in splits.items()
            if split
        }
        document = {"seed": record.holdout.seed, **names}
        write_atomically(folder / SPLIT_FILE, json.dumps(document, indent=1) + "\n")
