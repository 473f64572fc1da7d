"""Tables for a terminal."""

from terminaltables import AsciiTable


def table(rows: list[list]) -> str:
    drawn = AsciiTable([[str(cell) for cell in row] for row in rows])
    drawn.justify_columns = dict.fromkeys(range(1, len(rows[0])), "right")
    return str(drawn.table)
