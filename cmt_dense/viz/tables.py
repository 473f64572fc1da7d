"""Tables for a terminal, and CSV files that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from terminaltables import AsciiTable

# What a spreadsheet would run as a formula, or change into another number or a date.
_NOT_KEPT = re.compile(r"\s*[=+\-@]|[\t\r]|(0\d+|\d+[eE]\d+|\d+([-/:]\d+)+)$")


def table(rows: list[list]) -> str:
    drawn = AsciiTable([[str(cell) for cell in row] for row in rows])
    drawn.justify_columns = dict.fromkeys(range(1, len(rows[0])), "right")
    return str(drawn.table)


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Writes a CSV file in UTF-8, with the byte order mark that Excel needs."""
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_text, columns))
        writer.writerows(map(_as_text, row) for row in rows)


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _NOT_KEPT.match(cell) else cell
