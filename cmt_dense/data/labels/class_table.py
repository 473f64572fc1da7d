"""Reads the classes of masks: from --classes, or from the table that a labelling tool wrote."""

import csv
import re
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from cmt_dense.data.files import existing, read_lines
from cmt_dense.data.names import class_name
from cmt_dense.errors import UserError

_NAMES_FILE = "class_names.txt"  # a name to a line, as labelme and `convert` write it
_TABLE_FILES = (
    "labelmap.txt",  # CVAT
    "label_colors.txt",
    "class_dict.csv",
    "_classes.csv",  # Roboflow
    "train/_classes.csv",
    _NAMES_FILE,
)
_HEADING_WITHIN = 5
_COLUMNS = {
    **dict.fromkeys(("name", "class", "class_name", "class_names", "label"), "name"),
    **{heading: heading[0] for heading in ("r", "g", "b", "red", "green", "blue")},
    "pixel value": "value",
}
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

Row = dict[str, str]


class ClassTable(NamedTuple):
    """The classes that a file lists. In masks, `names[i]` has the index i or `colours[i]`."""

    path: Path
    names: list[str]
    colours: list[int] | None


Classes = Sequence[str] | int | ClassTable


def read_classes(words: Sequence[str]) -> Classes:
    """Parses --classes: a count, a file of names or of names and colours, or the names."""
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


def table_file(folder: Path) -> Path | None:
    return next(filter(None, (existing(folder / name) for name in _TABLE_FILES)), None)


def find_table(folder: Path) -> ClassTable | None:
    if (path := table_file(folder)) is None:
        return None
    if path.name.lower() != _NAMES_FILE:
        return _parse_table(path, read_lines(path))
    return ClassTable(path, _distinct([class_name(x) for x in read_lines(path) if x], path), None)


def _parse_table(path: Path, lines: list[str]) -> ClassTable | None:
    """Parses a table of names with colours or values. Returns None for a plain list of names."""
    filled = {n: line for n, line in enumerate(lines, 1) if line.strip(",;") and line[0] != "#"}
    rows = _rows_by_heading(filled) or _rows_by_pattern(filled)
    if not rows:
        if path.suffix.lower() == ".csv" and any("," in line for line in lines):
            raise UserError(f"{path}: needs the columns name, r, g and b")
        return None
    names: list[str] = []
    colours: list[int] = []
    for n, row in rows.items():
        name = class_name(row.get("name") or "").strip('"')
        colour = _colour(row)
        if "value" in row:
            if row["value"].strip() != str(len(names)) or not name:
                raise UserError(f"{path}: line {n} should give the name of value {len(names)}")
        elif not name or colour is None:
            raise UserError(f"{path}: line {n} is not a name and a colour, as in `sky,70,130,180`")
        elif colour in colours:
            twin = names[colours.index(colour)]
            raise UserError(f"{path}: line {n} gives {name!r} the colour of {twin!r}")
        else:
            colours.append(colour)
        names.append(name)
    return ClassTable(path, _distinct(names, path), colours or None)


def _rows_by_heading(lines: dict[int, str]) -> dict[int, Row]:
    """Returns the rows below the first line that names the columns, which may be in any order."""
    for (n, line), delimiter in product(list(lines.items())[:_HEADING_WITHIN], ",;\t"):
        cells = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
        columns = [_COLUMNS.get(cell.strip().lower(), "") for cell in next(cells([line]))]
        if {"name", "r", "g", "b"} <= {*columns} or {"name", "value"} == {*columns}:
            wanted = {*columns} - {"value"} if "r" in columns else {*columns}
            below = {m: next(cells([text])) for m, text in lines.items() if m > n and text != line}
            return {
                m: {key: cell for key, cell in zip(columns, row, strict=False) if key in wanted}
                for m, row in below.items()
            }
    return {}


def _rows_by_pattern(lines: dict[int, str]) -> dict[int, Row]:
    rows: dict[int, Row] = {}
    for n, line in lines.items():
        match = next(filter(None, (pattern.fullmatch(line) for pattern in _COLOUR_ROWS)), None)
        if match or rows or re.search(r"\d", line):  # anything but a heading
            rows[n] = match.groupdict() if match else {}
    return rows if any(rows.values()) else {}


def _colour(row: Row) -> int | None:
    try:
        levels = [float(row[key]) for key in "rgb" if "hex" not in row]
        is_whole = all(level.is_integer() for level in levels)
        return int(row.get("hex") or bytes(map(int, levels)).hex(), 16) if is_whole else None
    except (KeyError, ValueError):
        return None


def _distinct(names: list[str], source: object) -> list[str]:
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"{source}: names {repeated!r} twice")
    return names
