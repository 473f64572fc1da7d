"""The confusions in a segmenter's or a classifier's report."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.evaluator import BaseMetric

from cmt_dense.viz.report import Confusion, Page, Table

_MOST_IN_MATRIX = 30
_MOST_PAIRS = 15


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
