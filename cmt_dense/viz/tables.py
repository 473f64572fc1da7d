"""Tables for a terminal, and CSV files that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from terminaltables import AsciiTable

WriteRow = Callable[[Iterable[object]], object]

# What a spreadsheet would run as a formula, or change into another number or a date.
_NOT_KEPT = re.compile(r"\s*[=+\-@]|[\t\r]|(0\d+|\d+[eE]\d+|\d+([-/:]\d+)+)$")


def table(rows: list[list]) -> str:
    drawn = AsciiTable([[str(cell) for cell in row] for row in rows])
    drawn.justify_columns = dict.fromkeys(range(1, len(rows[0])), "right")
    return str(drawn.table)


@contextmanager
def csv_file(path: Path, columns: Sequence[str], is_live: bool = False) -> Iterator[WriteRow]:
    """Yields a function that adds a row. The file has the byte order mark that Excel needs.

    If it `is_live`, each row reaches the file at once.
    """
    buffering = 1 if is_live else -1
    with path.open("w", buffering, "utf-8-sig", "backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_text, columns))
        yield lambda row: writer.writerow(map(_as_text, row))


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with csv_file(path, columns) as write:
        for row in rows:
            write(row)


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _NOT_KEPT.match(cell) else cell
