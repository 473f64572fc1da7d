"""Reads the classes of masks: from --classes, or from the table that a labelling tool wrote."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cmt_dense.data.files import read_lines
from cmt_dense.errors import UserError

_TABLE_FILES = (
    "labelmap.txt",  # CVAT
    "label_colors.txt",
    "class_dict.csv",
    "_classes.csv",  # Roboflow
    "train/_classes.csv",
)
_GAP = r"[\s,;:]+"
_RGB = rf"\(?(?P<r>\d{{1,3}}){_GAP}(?P<g>\d{{1,3}}){_GAP}(?P<b>\d{{1,3}})\)?"
_COLOUR_ROWS = [
    re.compile(pattern)
    for pattern in (
        rf"(?P<name>[^:]+):{_RGB}:.*",
        rf"(?:\d+[,;\t]\s*)?(?P<name>.+?){_GAP}\"?{_RGB}\"?[,;]*",
        rf"{_RGB}{_GAP}(?P<name>.+)",
        rf"(?P<name>.+?){_GAP}#(?P<hex>[0-9a-fA-F]{{6}})[,;]*",
    )
]


class ClassTable(NamedTuple):
    """Row i is the class of index i, and of `colours[i]`."""

    path: Path
    names: list[str]
    colours: list[int] | None


Classes = Sequence[str] | int | ClassTable


def read_classes(words: Sequence[str]) -> Classes:
    """What follows --classes: a count, a file of names or of names and colours, or the names."""
    if len(words) == 1 and words[0].isdecimal():
        return int(words[0])
    if len(words) == 1 and (words[0].lower().endswith((".txt", ".csv")) or "," not in words[0]):
        try:
            lines = read_lines(Path(words[0]))
        except UserError as error:
            raise UserError(
                f"--classes {words[0]}: takes a count, two or more names with the background "
                f"included, or a UTF-8 file with a name to a line ({error})"
            ) from error
        if table := _parse_table(Path(words[0]), lines):
            return table
    else:
        lines = [name.strip() for word in words for name in word.split(",")]
    return _distinct(list(filter(None, lines)), f"--classes {' '.join(words)}")


def find_table(folder: Path) -> ClassTable | None:
    path = next((folder / name for name in _TABLE_FILES if (folder / name).is_file()), None)
    return _parse_table(path, read_lines(path)) if path else None


def _parse_table(path: Path, lines: list[str]) -> ClassTable | None:
    rows = {n: line for n, line in enumerate(lines, 1) if line.strip(",;") and line[0] != "#"}
    if re.match(r"pixel value\W+class", next(iter(rows.values()), ""), re.IGNORECASE):
        return _numbered_table(path, dict(list(rows.items())[1:]))
    matches = {
        n: next(filter(None, (pattern.fullmatch(line) for pattern in _COLOUR_ROWS)), None)
        for n, line in rows.items()
    }
    if not any(matches.values()):
        return None
    names: list[str] = []
    colours: list[int] = []
    for n, match in matches.items():
        if match is None and not names and not re.search(r"\d", rows[n]):
            continue  # a heading
        fields = match.groupdict() if match else {}
        levels = [int(fields[key]) for key in "rgb" if key in fields]
        if match is None or max(levels, default=0) > 255:
            raise UserError(
                f"{path}: line {n} is not a name with a colour, such as `sky,70,130,180`"
            )
        names.append(fields["name"].strip(' "'))
        colours.append(int(fields.get("hex") or bytes(levels).hex(), 16))
        if colours[-1] in colours[:-1]:
            twin = names[colours.index(colours[-1])]
            raise UserError(f"{path}: line {n} gives {names[-1]!r} the colour of {twin!r}")
    return ClassTable(path, _distinct(names, path), colours)


def _numbered_table(path: Path, rows: dict[int, str]) -> ClassTable:
    names: list[str] = []
    for n, line in rows.items():
        if not (match := re.fullmatch(rf'"?{len(names)}"?{_GAP}(.+)', line)):
            raise UserError(f"{path}: line {n} should give the name of value {len(names)}")
        names.append(match[1].strip('"'))
    return ClassTable(path, _distinct(names, path), None)


def _distinct(names: list[str], source: object) -> list[str]:
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"{source}: names {repeated!r} twice")
    return names
