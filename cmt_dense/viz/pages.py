"""Renders the self-contained HTML pages: an evaluation's report, and a review of labels."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image


def rendered(template: str, **values: Any) -> bytes:
    # Autoescaping keeps users' class and file names from being read as HTML.
    environment = Environment(
        loader=PackageLoader("cmt_dense.viz", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(embedded=_embedded, polyline=_polyline)
    text = environment.get_template(template).render(values)
    return text.encode(errors="backslashreplace")  # a file's name need not be Unicode


def _embedded(picture: Image.Image) -> str:
    picture.save(jpeg := BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{b64encode(jpeg.getvalue()).decode()}"


def _polyline(precisions: np.ndarray) -> str:
    """Returns the SVG points of a precision-recall curve, in a square of side 100."""
    recalls = np.linspace(0, 100, len(precisions))
    return " ".join(
        f"{x:.0f},{100 - 100 * y:.1f}" for x, y in zip(recalls, precisions, strict=True)
    )


class Table(NamedTuple):
    title: str
    note: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]  # each begins with a name
    bars: Sequence[float | None] = ()  # from 0 to 1, one for each row


class Curve(NamedTuple):
    name: str
    caption: str
    precisions: Sequence[np.ndarray]  # at evenly spaced recalls: a solid line, then a dashed one
    point: tuple[float, float] | None  # recall and precision


class Curves(NamedTuple):
    title: str
    note: str
    curves: Sequence[Curve]


class Confusion(NamedTuple):
    note: str
    names: Sequence[str]
    counts: np.ndarray  # [labelled, predicted]
    totals: np.ndarray  # each labelled class's total, including columns that are not shown


class Case(NamedTuple):
    name: str
    caption: str
    picture: Image.Image


@dataclass
class Page:
    title: str
    facts: dict[str, str]
    headlines: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    is_undertrained: bool = False
    tables: list[Table] = field(default_factory=list)
    curves: list[Curves] = field(default_factory=list)
    confusion: Confusion | None = None
    cases_note: str = ""
    cases: list[Case] = field(default_factory=list)

    def render(self) -> bytes:
        return rendered("report.html.jinja", **vars(self))
