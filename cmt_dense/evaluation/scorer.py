"""The base class of each task's scorer, with the metric and report tables that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from mmengine.evaluator import BaseMetric
from PIL import Image

from cmt_dense.structures import Patch, Prediction, Sample
from cmt_dense.viz.pages import Confusion, Page, Table

Found = TypeVar("Found", bound=Prediction)
Row = TypeVar("Row")
Corners = tuple[float, float, float, float]  # left, top, right, bottom
# Takes a weight for each image, and returns the overall score followed by each class's.
WeightedScore = Callable[[np.ndarray], np.ndarray]
ReadImage = Callable[[Sample], np.ndarray]

_MOST_IN_MATRIX = 30
_MOST_PAIRS = 15

KINDS = {
    "missing": "An object that has no label",
    "class": "A label of the wrong class",
    "box": "A badly placed box",
    "spurious": "A label on nothing",
    "region": "A wrong part of a mask",
}


class Side(NamedTuple):
    """The class, and any box, that either the labels or the model give to a suspect."""

    name: str
    box: Corners | None = None


class Suspect(NamedTuple):
    kind: str  # one of KINDS
    score: float  # from 0 to 1: how surely the model disagrees
    labelled: Side | None
    predicted: Side | None
    region: Patch | None = None


class Scorer(ABC, Generic[Found, Row]):
    """Scores predictions against labels, and keeps a small row for each image.

    The metrics, their intervals and the report are all computed from those rows.

    It does not matter whether a prediction came from PyTorch, from tiles or from an ONNX file.
    """

    title: str  # of the headline figure
    digits = 2
    best = 100  # of the headline figure

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = tuple(map(str, classes))
        self.rows: list[Row] = []

    def add(self, sample: Sample, found: Found) -> None:
        self.rows.append(self.row(sample, found))

    @abstractmethod
    def row(self, sample: Sample, found: Found) -> Row:
        """Scores one image. The row can be pickled, to be gathered from other processes."""

    def row_of_tested(self, tested: Mapping[str, Any]) -> Row | None:
        """Scores one of OpenMMLab's data samples, or returns None if it lacks the labels.

        The row must not be a tuple, which mmengine would take apart.
        """
        return None

    @abstractmethod
    def weighted_score(self) -> WeightedScore:
        """Returns a fast scoring function for bootstrapping. A class with no labels gets NaN."""

    @abstractmethod
    def describe(self, page: Page, read_image: ReadImage, threshold: float | None) -> None:
        """Adds its part to the report. `threshold` is the score that did best on validation."""

    @abstractmethod
    def draw_tested(
        self, tested: Mapping[str, Any], image: np.ndarray, side: int, threshold: float
    ) -> Image.Image:
        """Draws a data sample's labels and its prediction."""

    @abstractmethod
    def suspects(self, pairs: Iterable[tuple[Sample, Found]]) -> Iterator[list[Suspect]]:
        """Yields, for each image, the labels that the model disagrees with."""

    @abstractmethod
    def labels_key(self, sample: Sample) -> object:
        """Returns a value whose repr is the same for the same labels, in any order of classes."""


class ScorerMetric(BaseMetric):
    """Feeds a scorer from the Runner, which gathers the rows from every process."""

    default_prefix = "report"
    scorer: Scorer[Any, Any]

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        self.results += map(self.scorer.row_of_tested, data_samples)

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        self.scorer.rows = [row for row in results if row is not None]
        return {}


def with_mean(by_class: np.ndarray) -> np.ndarray:
    known = by_class[~np.isnan(by_class)]
    return np.append(known.mean() if len(known) else np.nan, by_class)


def ratios(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    return np.divide(parts, wholes, out=np.full(len(parts), np.nan), where=wholes > 0)


def add_confusions(page: Page, classes: Sequence[str], counts: np.ndarray, unit: str) -> None:
    """Adds a table by class and a confusion matrix to the page. `counts` is [label, prediction]."""
    right = counts.diagonal()
    labelled = counts.sum(axis=1)
    predicted = counts.sum(axis=0)
    wholes = {"Recall": labelled, "Precision": predicted}
    if unit == "pixels":
        wholes = {"IoU": labelled + predicted - right, **wholes}
    rows = []
    bars = []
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
    shown = np.arange(len(classes))
    labelled = counts.sum(axis=1)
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
