"""A CSV file with a box to a row."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from cmt_dense.data.files import IMAGE_SUFFIXES, files_under, is_image
from cmt_dense.data.formats.base import Format, Found, Place
from cmt_dense.data.formats.csv_table import (
    CENTRED,
    CORNERS,
    Layout,
    Row,
    has_decimal_commas,
    layout_of,
    read_table,
)
from cmt_dense.data.formats.one_file import found_in
from cmt_dense.data.labels.annotations import number
from cmt_dense.data.labels.collector import Collector
from cmt_dense.data.labels.geometry import box_around
from cmt_dense.data.labels.objects import CocoFile
from cmt_dense.data.names import folded
from cmt_dense.data.once import once
from cmt_dense.data.tree import Tree, head
from cmt_dense.errors import UserError

_ONLY_CLASS = "object"
_EMPTY = ("", "na", "n/a", "nan", "null", "none", "-")
_FRACTION = 1.01  # rounding puts some a little past 1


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
        except UserError:  # which reading it then tells
            subsets.clear()
        for subset, names in (subsets or {None: []}).items():
            yield found_in(tree, file, list(dict.fromkeys(names)).copy, subset)


def _table(path: Path) -> tuple[Layout, dict[int, Row]]:
    return once(("document", path), lambda: read_table(path))


def _read(place: Place) -> CocoFile:
    path, collector = place.path, Collector(place.path, place.images)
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
    by_image, stems = defaultdict(list), _by_stem(place.images)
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
    """None for a row that only says that its image shows nothing."""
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
    """For tables that leave out the suffix."""
    names = (image.relative_to(folder) for image in files_under(folder, IMAGE_SUFFIXES))
    return {folded(name.with_suffix("").as_posix()): name.as_posix() for name in names}


FORMAT = Format("CSV of boxes", "csv", _find, _read, has_masks=False)
