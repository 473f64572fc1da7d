"""A CSV file with one box in each row."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from cmt_dense.data.cache import once
from cmt_dense.data.files import (
    is_image,
    locate,
    read_lines,
    read_text,
)
from cmt_dense.data.formats.base import Format, Found, Place, found_in
from cmt_dense.data.labels.collector import Collector, box_around
from cmt_dense.data.labels.objects import EDGE_TOLERANCE, CocoFile, number
from cmt_dense.data.names import folded
from cmt_dense.data.tree import Tree
from cmt_dense.errors import UserError
from cmt_dense.files import head
from cmt_dense.media.images import read_header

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
    "corners": "bboxxyxy boxxyxy xyxy",
    "sized": "bboxxywh boxxywh xywh",
    "box": "bbox box",
    "crowd": "isgroupof iscrowd crowd difficult",
    "score": "score conf confidence",
}
_FROM_ZERO = {"x0": "xmin", "y0": "ymin", "x1": "xmax", "y1": "ymax"}
# The columns that can give a box, in order of preference.
CORNERS = ("left", "top", "right", "bottom")
CENTRED = ("centre x", "centre y", "width", "height")
SIZED = ("left", "top", "width", "height")
_SHAPES = (CORNERS, CENTRED, ("corners",), ("sized",), ("box",), SIZED)
_WITHOUT_HEADING = ("image", *CORNERS, "class")  # as keras-retinanet and Roboflow write it
_SEPARATORS = ",;\t| "
_HEADING_WITHIN = 10

_MACHINE_ID = re.compile(r"/[mg]/\w", re.IGNORECASE)
_DESCRIPTIONS = ("*class-descriptions*.csv", "metadata/classes.csv")
_ONLY_CLASS = "object"
_EMPTY = ("", "na", "n/a", "nan", "null", "none", "-")
_NO_CLASS = ("n/a", "nan", "null")
_NEARLY_ALL = 0.95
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
    names = list(dict.fromkeys(row.get("image", "") for row in rows.values()))
    files = dict(zip(names, locate(names, place.images), strict=True))
    for line in (line for line in values if (rows[line].get("split") or None) == place.part):
        name = rows[line].get("image", "")
        by_image[files[name] or name].append(line)
    shape = layout.shape
    if shape == ("box",):
        boxes = [(files[rows[line].get("image", "")], box) for line, box in values.items() if box]
        shape = _shape_of_boxes(path, boxes)
    classes = _descriptions(collector) if _has_machine_ids(rows.values()) else {}
    unread = _unread_columns(layout)
    for lines in by_image.values():
        with collector.reading(path):
            name = rows[lines[0]].get("image", "")
            if not collector.add_named_image(name, where=f"{path}: line {lines[0]}"):
                continue
            scale = collector.size * 2 if are_fractions else (1,) * 4
            for line in (line for line in lines if values[line]):
                with collector.reading_object(f"{path}: line {line}"):
                    row = rows[line]
                    pixels = [value * side for value, side in zip(values[line], scale, strict=True)]
                    label = row.get("class", "" if "class" in layout.columns else _ONLY_CLASS)
                    collector.add(
                        None if label.lower() in _NO_CLASS else classes.get(label, label),
                        box=_box(shape, pixels),
                        is_crowd=row.get("crowd", "").lower() in ("1", "true"),
                        extras=unread | {"score": row.get("score", "") not in ("", "1", "1.0")},
                    )
    return collector.finish(sort_classes=True)


def _shape_of_boxes(path: Path, boxes: Sequence[tuple[Path | None, list[float]]]) -> tuple[str]:
    """Decides from the values whether a column `bbox` holds two corners, or a corner and a size."""
    ordered = sum(box[2] > box[0] and box[3] > box[1] for _, box in boxes)
    if not boxes or ordered < _NEARLY_ALL * len(boxes):
        return ("sized",)
    size_of = cache(lambda file: read_header(file).displayed)
    too_large = 0  # as a corner and a size
    for file, (x, y, third, fourth) in boxes:
        with suppress(UserError):  # the checks report this error
            width, height = size_of(file) if file else (math.inf, math.inf)
            fits_as_corners = max(third - width, fourth - height) <= EDGE_TOLERANCE
            overshoot = max((x + third) / width, (y + fourth) / height)
            too_large += fits_as_corners and overshoot > 1 / _NEARLY_ALL
    if too_large > (1 - _NEARLY_ALL) * len(boxes):
        return ("corners",)
    if ordered < len(boxes):
        return ("sized",)
    shown = ", ".join(f"{value:g}" for value in boxes[0][1])
    raise UserError(
        f"{path}: its boxes, such as [{shown}], could be left, top, right and bottom, or x, y, "
        "width and height. Rename their column to bbox_xyxy for the first, or to bbox_xywh"
    )


def _has_machine_ids(rows: Iterable[Row]) -> bool:
    return any(_MACHINE_ID.match(row.get("class", "")) for row in rows)


def _descriptions(collector: Collector) -> dict[str, str]:
    """Returns the names that a file nearby gives to Open Images' ids, such as /m/014j1m."""
    folder = collector.path.parent
    for home, pattern in product((folder, folder.parent), _DESCRIPTIONS):
        for file in sorted(home.glob(pattern)):
            collector.sources.append(file)
            lines = read_lines(file)
            separator = max(",;\t", key="".join(lines).count)
            rows = (
                [cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator)
            )
            pairs = (sorted(row[:2], key=lambda cell: not _MACHINE_ID.match(cell)) for row in rows)
            return {pair[0].lower(): pair[1] for pair in pairs if len(pair) == 2}
    return {}


def _unread_columns(layout: Layout) -> dict[str, bool]:
    """Returns the headings of the columns that say something else than a box or an image's size."""
    others = (name for n, name in enumerate(layout.heading) if n not in layout.columns.values())
    return {name: True for name in others if not re.search(r"(?i)width|height|^(id|)$", name)}


def _cells(layout: Layout, row: Row) -> list[str]:
    """Returns the cells of a row's box, or [] if the row marks an image without objects."""
    cells = [row.get(column, "") for column in layout.shape]
    if all(cell.lower().strip("[]") in _EMPTY for cell in cells):
        return []
    return re.split(r"[,;\s]+", cells[0].strip("[]() ")) if len(cells) == 1 else cells


def _are_fractions(path: Path, layout: Layout, values: Mapping[int, list[float]]) -> bool:
    if not 0 < max((max(box) for box in values.values() if box), default=0) <= _FRACTION:
        return False
    if layout.shape not in (CORNERS, CENTRED, ("corners",)):
        first = layout.heading[layout.columns[layout.shape[0]]]
        if first.strip().lower() in ("x", "bbox", "box") or layout.shape == ("sized",):
            raise UserError(
                f"{path}: its boxes are fractions, so {first!r} could start at the centre, as in "
                "YOLO, or at the corner. Name the columns x_center and y_center, or xmin and ymin"
            )
    return True


def _box(shape: tuple[str, ...], values: list[float]) -> list[float]:
    x, y, width, height = values
    if shape == CENTRED:
        return [x - width / 2, y - height / 2, width, height]
    return box_around(values) if shape in (CORNERS, ("corners",)) else values


FORMAT = Format("CSV of boxes", "csv", _find, _read, has_masks=False)
