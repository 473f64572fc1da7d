"""What `review`, `compare` and the ranking of unlabelled images ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from mmengine.evaluator import BaseMetric

from cmt_dense.structures import Patch, Prediction
from cmt_dense.viz.pages import Confusion, Page, Table

Truth = TypeVar("Truth")
Found = TypeVar("Found", bound=Prediction)
Corners = tuple[float, float, float, float]  # left, top, right, bottom
# From the number of times that each image counts, to the headline figure and then each class's.
Scorer = Callable[[np.ndarray], np.ndarray]

KINDS = {
    "missing": "An object that has no label",
    "class": "A label of the wrong class",
    "box": "A badly placed box",
    "spurious": "A label on nothing",
    "region": "A wrong part of a mask",
}

_MOST_IN_MATRIX = 30
_MOST_PAIRS = 15


class Side(NamedTuple):
    """What the labels, or the model, say about a place."""

    name: str
    box: Corners | None = None


class Suspect(NamedTuple):
    kind: str  # one of KINDS
    score: float  # from 0 to 1: how surely the model disagrees
    labelled: Side | None
    predicted: Side | None
    region: Patch | None = None


class Judge(ABC, Generic[Truth, Found]):
    title: str  # of the figure that `scorer` gives
    digits = 2

    @abstractmethod
    def truth_in(self, record: Mapping[str, Any], classes: Sequence[str]) -> Truth:
        """From a data set's record."""

    @abstractmethod
    def essence(self, truth: Truth) -> object:
        """Its repr is the same for the same labels, whatever the order of the classes."""

    @abstractmethod
    def suspects(self, pairs: Iterable[tuple[Truth, Found]]) -> Iterator[list[Suspect]]:
        """Those of each image."""

    @abstractmethod
    def scorer(self, pairs: Iterable[tuple[Truth, Found]], classes: Sequence[str]) -> Scorer:
        """A class that cannot be scored gets NaN."""

    @abstractmethod
    def uncertainty(self, found: Found) -> float | None:
        """How much the model would learn from this image's labels, by its own doubt."""

    def coarser(self) -> "Judge[Truth, Found]":
        """The one for a comparison with models that give less, as boxes are less than masks."""
        return self


def with_mean(by_class: np.ndarray) -> np.ndarray:
    known = by_class[~np.isnan(by_class)]
    return np.append(known.mean() if len(known) else np.nan, by_class)


def ratios(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    return np.divide(parts, wholes, out=np.full(len(parts), np.nan), where=wholes > 0)


class Gatherer(BaseMetric):
    """A metric that reports nothing, so that mmengine gathers its rows from every process."""

    default_prefix = "report"

    def __init__(self, runner: Any) -> None:
        super().__init__(collect_device="gpu" if runner.distributed else "cpu")
        runner.test_evaluator.metrics.append(self)
        self.dataset = runner.test_dataloader.dataset
        self.classes = [str(name) for name in self.dataset.metainfo.get("classes") or ()]
        self.rows: list[dict[str, Any]] = []

    def compute_metrics(self, results: list[dict[str, Any]]) -> dict[str, float]:
        self.rows = [row for row in results if row]
        return {}


def add_confusions(page: Page, classes: Sequence[str], counts: np.ndarray, unit: str) -> None:
    """`counts` is [labelled, predicted]."""
    right, labelled, predicted = counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0)
    wholes = {"Recall": labelled, "Precision": predicted}
    if unit == "pixels":
        wholes = {"IoU": labelled + predicted - right, **wholes}
    rows, bars = [], []
    for n, name in enumerate(classes):
        shares = [right[n] / whole[n] if whole[n] else None for whole in wholes.values()]
        cells = ["–" if share is None else f"{100 * share:.2f}" for share in shares]
        rows.append([name, *cells, f"{labelled[n]:,}"])
        bars.append(shares[0])
    columns = ["Class", *wholes, unit.capitalize()]
    note = "In percent. A class's recall is its accuracy."
    page.tables.append(Table("By class", note, columns, rows, bars))
    add_matrix(page, classes, counts, unit)


def add_matrix(page: Page, classes: Sequence[str], counts: np.ndarray, unit: str) -> None:
    shown, labelled = np.arange(len(classes)), counts.sum(axis=1)
    wrong = counts - np.diag(counts.diagonal())
    note = f"Each row is a labelled class: the percentage of its {unit} predicted as each column."
    if len(classes) > _MOST_IN_MATRIX:
        involved = wrong.sum(axis=0) + wrong.sum(axis=1)
        shown = np.sort(np.argsort(-involved, kind="stable")[:_MOST_IN_MATRIX])
        note += f" These are the {len(shown)} of {len(classes)} classes in the most mistakes."
        order = np.argsort(-wrong, axis=None, kind="stable")[:_MOST_PAIRS]
        pairs = [
            [classes[a], classes[b], f"{wrong[a, b]:,}", f"{100 * wrong[a, b] / labelled[a]:.1f}"]
            for a, b in zip(*np.unravel_index(order, wrong.shape), strict=True)
            if wrong[a, b]
        ]
        columns = ["Labelled", "Predicted", unit.capitalize(), "Percent of the class"]
        page.tables.append(Table("The commonest mistakes", "", columns, pairs))
    names = [classes[n] for n in shown.tolist()]
    page.confusion = Confusion(note, names, counts[np.ix_(shown, shown)], labelled[shown])
