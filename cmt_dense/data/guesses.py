"""Tells the labels that a model guessed, and that nobody has changed, from all others."""

from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path

from cmt_dense.data.cache import once
from cmt_dense.data.files import read_lines
from cmt_dense.data.names import folded
from cmt_dense.data.problems import Problem
from cmt_dense.data.split import Split

GUESSES_FILE = "guesses.sha256"
_DEPTH = 3  # how far above an image that file may lie
_HEADING = (
    "# A model guessed these images' labels. While they are unchanged, they are never scored.\n"
    "# Delete this file once you have checked them all.\n"
)
_SCORED = "A model's unchanged guesses, against which nothing can be scored"


def write_guesses(folder: Path, splits: Iterable[Split], stems: Collection[str] = ()) -> None:
    """Records the labels of the data set in `folder` as guesses: all, or those of `stems`."""
    lines = [
        _line(file, digest)
        for split in splits
        for file, digest in split.digests().items()
        if not stems or file.stem in stems
    ]
    (folder / GUESSES_FILE).write_text(_HEADING + "\n".join(lines) + "\n", encoding="utf-8")


def guesses_in(split: Split) -> dict[Path, Path]:
    """Maps each image whose labels are still a model's guesses to the file that says so."""
    folders = {file.parent for file in split.files()}
    above = {up for folder in folders for up in (folder, *folder.parents[:_DEPTH])}
    records = sorted(filter(Path.is_file, (folder / GUESSES_FILE for folder in above)))
    known = {line: file for file in records for line in once(file, partial(read_lines, file))}
    lines = {file: _line(file, digest) for file, digest in split.digests().items()} if known else {}
    return {file: known[line] for file, line in lines.items() if line in known}


def scored_guesses(split: Split) -> list[Problem]:
    return [
        Problem(_SCORED, f"{file}: has a model's labels. {advice(record)}", fatal=True)
        for file, record in guesses_in(split).items()
    ]


def advice(record: Path) -> str:
    return f"Correct them, or delete {record} if you have checked them all"


def _line(image: Path, digest: str) -> str:
    return f"{digest}  {folded(image.stem)!a}"
