"""The report of an evaluation: one HTML file, with no script and nothing to fetch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from cmt_dense.viz.pages import rendered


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
    totals: np.ndarray  # of each labelled class, with the columns that are left out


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
    tables: list[Table] = field(default_factory=list)
    curves: list[Curves] = field(default_factory=list)
    confusion: Confusion | None = None
    cases_note: str = ""
    cases: list[Case] = field(default_factory=list)

    def render(self) -> bytes:
        return rendered("report.html.jinja", **vars(self))
