"""Makes sense of a table of boxes: its separator, its columns and its numbers."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from cmt_dense.data.files import is_image, read_text
from cmt_dense.errors import UserError

Row = dict[str, str]

# Each column's usual headings, without case or punctuation. An earlier one is preferred.
_HEADINGS = {
    "image": "filename imagename imagepath imgname imgpath filepath imagefile image img file path "
    "fname imageid imgid frame name id",
    "class": "classname class labelname label categoryname category species type object name "
    "classid categoryid labelid",
    "split": "split subset set",
    "left": "xmin minx x1 left xtl bboxxmin x0 x bboxx bboxleft",
    "top": "ymin miny y1 top ytl bboxymin y0 y bboxy bboxtop",
    "right": "xmax maxx x2 right xbr bboxxmax",
    "bottom": "ymax maxy y2 bottom ybr bboxymax",
    "centre x": "xcenter centerx xcentre centrex cx xc",
    "centre y": "ycenter centery ycentre centrey cy yc",
    "width": "bboxwidth boxwidth bboxw w width",
    "height": "bboxheight boxheight bboxh h height",
    "box": "bbox box",
}
_FROM_ZERO = {"x0": "xmin", "y0": "ymin", "x1": "xmax", "y1": "ymax"}
# The columns that can give a box, in order of preference.
CORNERS = ("left", "top", "right", "bottom")
CENTRED = ("centre x", "centre y", "width", "height")
SIZED = ("left", "top", "width", "height")
_SHAPES = (CORNERS, CENTRED, ("box",), SIZED)
_WITHOUT_HEADING = ("image", *CORNERS, "class")  # as keras-retinanet and Roboflow write it
_SEPARATORS = ",;\t| "
_HEADING_WITHIN = 10


class Layout(NamedTuple):
    separator: str
    columns: dict[str, int]
    shape: tuple[str, ...]
    heading: list[str]  # empty if there is none
    skipped: int  # the rows before the data


def layout_of(text: str) -> Layout | None:
    for separator in _SEPARATORS:
        try:
            rows = list(islice(_rows(text, separator), _HEADING_WITHIN))
        except csv.Error:
            continue
        for number, row in enumerate(rows, 1):
            columns = _columns(row)
            shape = next((shape for shape in _SHAPES if columns.keys() >= {*shape}), None)
            if shape and "image" in columns:
                return Layout(separator, columns, shape, row, number)
        filled = [row for row in rows[:-1] or rows if any(row)]  # the last may be cut short
        if filled and all(map(_is_box_without_heading, filled)):
            columns = {name: n for n, name in enumerate(_WITHOUT_HEADING)}
            return Layout(separator, columns, CORNERS, [], 0)
    return None


def read_table(path: Path) -> tuple[Layout, dict[int, Row]]:
    """The rows are by their line in the file."""
    text = read_text(path)
    if (layout := layout_of(text)) is None:
        raise UserError(f"{path}: has no columns such as filename, class, xmin, ymin, xmax, ymax")
    reader, rows = _rows(text, layout.separator), {}
    try:
        for cells in islice(reader, layout.skipped, None):
            if not "".join(cells).strip() or cells == layout.heading:
                continue
            if "".join(cells[len(layout.heading) or 6 :]).strip():
                raise UserError(
                    f"{path}: line {reader.line_num} has more cells than there are columns. Put a "
                    f"value that holds {layout.separator!r} in quotes"
                )
            named = ((name, n) for name, n in layout.columns.items() if n < len(cells))
            rows[reader.line_num] = {name: cells[n].strip() for name, n in named}
    except csv.Error as error:
        raise UserError(
            f"{path}: line {reader.line_num} is not readable as CSV ({error})"
        ) from error
    return layout, rows


def has_decimal_commas(path: Path, values: Sequence[str]) -> bool:
    """All of a table's numbers decide together, since 1,234 alone could be either."""
    commas = [value for value in values if "," in value]
    if mixed := next((value for value in commas if "." in value), None):
        return mixed.rindex(",") > mixed.rindex(".")
    if any(not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", value) for value in commas):
        return True
    if commas and not any("." in value for value in values):
        raise UserError(
            f"{path}: in {commas[0]}, the comma could mark decimals or thousands. Save the "
            "numbers with decimal points, and without separators"
        )
    return False


def _is_box_without_heading(row: Sequence[str]) -> bool:
    has_numbers = re.fullmatch(r"[-\d.,\s]*", "".join(row[1:5]))
    return (
        len(row) == len(_WITHOUT_HEADING) and is_image(Path(row[0].strip())) and bool(has_numbers)
    )


def _rows(text: str, separator: str) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)


def _columns(row: Sequence[str]) -> dict[str, int]:
    words = [re.sub(r"\(.*\)|[\W_]", "", cell.lower()) for cell in row]
    words = [_FROM_ZERO.get(word, word) for word in words] if "x0" in words else words
    columns: dict[str, int] = {}
    for name, headings in _HEADINGS.items():
        found = (words.index(heading) for heading in headings.split() if heading in words)
        if (column := next((n for n in found if n not in columns.values()), None)) is not None:
            columns[name] = column
    return columns
