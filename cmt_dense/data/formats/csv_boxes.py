"""A CSV file with one box in each row."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from cmt_dense.data.cache import once
from cmt_dense.data.files import IMAGE_SUFFIXES, files_under, is_image, read_text
from cmt_dense.data.formats.base import Format, Found, Place, found_in
from cmt_dense.data.labels.collector import Collector, box_around
from cmt_dense.data.labels.objects import CocoFile, number
from cmt_dense.data.names import folded
from cmt_dense.data.tree import Tree
from cmt_dense.errors import UserError
from cmt_dense.files import head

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

_ONLY_CLASS = "object"
_EMPTY = ("", "na", "n/a", "nan", "null", "none", "-")
_FRACTION = 1.01  # rounding puts some a little past 1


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
        for line, row in enumerate(rows, 1):
            columns = _columns(row)
            shape = next((shape for shape in _SHAPES if columns.keys() >= {*shape}), None)
            if shape and "image" in columns:
                return Layout(separator, columns, shape, row, line)
        filled = [row for row in rows[:-1] or rows if any(row)]  # the last may be cut short
        if filled and all(map(_is_box_without_heading, filled)):
            columns = {name: n for n, name in enumerate(_WITHOUT_HEADING)}
            return Layout(separator, columns, CORNERS, [], 0)
    return None


def read_table(path: Path) -> tuple[Layout, dict[int, Row]]:
    """Returns the layout of a CSV file, and its rows by line number."""
    text = read_text(path)
    if (layout := layout_of(text)) is None:
        raise UserError(f"{path}: has no columns such as filename, class, xmin, ymin, xmax, ymax")
    reader = _rows(text, layout.separator)
    rows = {}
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
    """Whether commas mark decimals. All values decide together, since 1,234 alone is ambiguous."""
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


def _find(tree: Tree) -> Iterator[Found]:
    for file in tree.labels({".csv", ".tsv"}):
        if not (tree.only or layout_of(head(file))):
            continue
        subsets = defaultdict(list)
        try:
            for row in _table(file)[1].values():
                name = row.get("image", "")
                namesakes = () if is_image(Path(name)) else tree.images.get(folded(name), ())
                subsets[row.get("split") or None].append(namesakes[0].name if namesakes else name)
        except UserError:  # reading the file later raises the error
            subsets.clear()
        for subset, names in (subsets or {None: []}).items():
            yield found_in(tree, file, list(dict.fromkeys(names)).copy, subset)


def _table(path: Path) -> tuple[Layout, dict[int, Row]]:
    return once(("document", path), lambda: read_table(path))


def _read(place: Place) -> CocoFile:
    path = place.path
    collector = Collector(place.path, place.images)
    layout, rows = _table(path)
    texts = {line: _cells(layout, row) for line, row in rows.items()}
    marks = (
        {",": ".", ".": ""}
        if has_decimal_commas(path, [c for cs in texts.values() for c in cs])
        else {",": ""}
    )
    table = str.maketrans(marks | dict.fromkeys(" \u00a0\u202f'", ""))
    values: dict[int, list[float]] = {}
    for line, cells in texts.items():
        with collector.reading_object(f"{path}: line {line}"):
            if len(cells) not in (0, 4):
                raise ValueError(f"has the box {cells}, not four numbers")
            values[line] = [number(cell.translate(table), "value") for cell in cells]
    are_fractions = _are_fractions(path, layout, values)
    by_image = defaultdict(list)
    stems = _by_stem(place.images)
    for line in (line for line in values if (rows[line].get("split") or None) == place.part):
        name = rows[line].get("image", "")
        by_image[name if is_image(Path(name)) else stems.get(folded(name), name)].append(line)
    for name, lines in by_image.items():
        with collector.reading(path):
            if not collector.add_named_image(name, where=f"{path}: line {lines[0]}"):
                continue
            scale = collector.size * 2 if are_fractions else (1,) * 4
            for line in (line for line in lines if values[line]):
                with collector.reading_object(f"{path}: line {line}"):
                    pixels = [value * side for value, side in zip(values[line], scale, strict=True)]
                    label = rows[line].get(
                        "class", "" if "class" in layout.columns else _ONLY_CLASS
                    )
                    collector.add(label, box=_box(layout, pixels))
    return collector.finish(sort_classes=True)


def _cells(layout: Layout, row: Row) -> list[str]:
    """Returns the cells of a row's box, or [] if the row marks an image without objects."""
    cells = [row.get(column, "") for column in layout.shape]
    if all(cell.lower().strip("[]") in _EMPTY for cell in cells):
        return []
    return re.split(r"[,;\s]+", cells[0].strip("[]() ")) if len(cells) == 1 else cells


def _are_fractions(path: Path, layout: Layout, values: Mapping[int, list[float]]) -> bool:
    if not 0 < max((max(box) for box in values.values() if box), default=0) <= _FRACTION:
        return False
    if layout.shape not in (CORNERS, CENTRED):
        first = layout.heading[layout.columns[layout.shape[0]]]
        if first.strip().lower() in ("x", "bbox", "box"):
            raise UserError(
                f"{path}: its boxes are fractions, so {first!r} could start at the centre, as in "
                "YOLO, or at the corner. Name the columns x_center and y_center, or xmin and ymin"
            )
    return True


def _box(layout: Layout, values: list[float]) -> list[float]:
    x, y, width, height = values
    if layout.shape == CENTRED:
        return [x - width / 2, y - height / 2, width, height]
    return box_around(values) if layout.shape == CORNERS else values


def _by_stem(folder: Path) -> dict[str, str]:
    """Maps the images' paths without a suffix to those with, for tables that leave it out."""
    names = (image.relative_to(folder) for image in files_under(folder, IMAGE_SUFFIXES))
    return {folded(name.with_suffix("").as_posix()): name.as_posix() for name in names}


FORMAT = Format("CSV of boxes", "csv", _find, _read, has_masks=False)
