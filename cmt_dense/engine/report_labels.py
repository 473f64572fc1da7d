"""A segmenter's or a classifier's part of the report: confusions, and the worst images.

These are metrics that report nothing, so that mmengine gathers their notes from every process.
"""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.evaluator import BaseMetric
from PIL import ImageOps

from cmt_dense.data.images import read_image
from cmt_dense.data.load_image import image_of
from cmt_dense.data.predictions import Segmentation, backdrop, shrunk_labels
from cmt_dense.engine.pictures import compare_labels
from cmt_dense.errors import UserError
from cmt_dense.viz.report import Case, Confusion, Page, Table

_SIDE, _THUMBNAIL = 548, 256
_MOST_IN_MATRIX = 30
_MOST_PAIRS = 15


class _Evidence(BaseMetric):
    default_prefix = "report"

    def __init__(self, dataset: Any, is_distributed: bool) -> None:
        super().__init__(collect_device="gpu" if is_distributed else "cpu")
        self.dataset = dataset
        self.classes = [str(name) for name in dataset.metainfo.get("classes") or ()]
        self.rows: list[dict[str, Any]] = []

    def compute_metrics(self, results: list[dict[str, Any]]) -> dict[str, float]:
        self.rows = [row for row in results if row]
        return {}


class PixelEvidence(_Evidence):
    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        self.results += [self._row(s) if "gt_sem_seg" in s else {} for s in data_samples]

    def _row(self, sample: dict[str, Any]) -> dict[str, Any]:
        truth, found = (sample[key]["data"][0].long() for key in ("gt_sem_seg", "pred_sem_seg"))
        truth, count = truth.to(found.device), len(self.classes)
        pairs = (truth * count + found)[truth < count].bincount().cpu().numpy()
        cells, (height, width) = np.flatnonzero(pairs), truth.shape
        ratio = _SIDE / max(width, height)
        size = (max(1, round(width * ratio)), max(1, round(height * ratio)))
        # Kept small, since only the end shows which images are the worst.
        maps = np.stack([shrunk_labels(each.cpu().numpy(), size) for each in (truth, found)])
        return {
            "path": sample.get("img_path"),
            "size": (width, height),
            "cells": cells,
            "counts": pairs[cells],
            "wrong": pairs[cells[cells % (count + 1) > 0]].sum() / max(1, pairs.sum()),
            "maps": (maps.shape, zlib.compress(maps.astype(np.uint16).tobytes(), 1)),
        }

    def describe(self, page: Page) -> None:
        counts = np.zeros(len(self.classes) ** 2, np.int64)
        for row in self.rows:
            counts[row["cells"]] += row["counts"]
        _add_confusions(page, self.classes, counts.reshape(len(self.classes), -1), "pixels")
        page.cases_note = "By the share of their labelled pixels that are wrong."
        for row in sorted(self.rows, key=lambda row: -row["wrong"])[:12]:
            try:
                image = read_image(Path(row["path"] or ""), row["size"])
            except UserError:  # a stock data set may read other formats, or other places
                continue
            shape, packed = row["maps"]
            maps = np.frombuffer(zlib.decompress(packed), np.uint16).reshape(shape)
            truth, found = (Segmentation(self.classes, each) for each in maps)
            picture = compare_labels(image, truth, found, _SIDE)
            page.cases.append(Case(Path(row["path"]).name, f"{row['wrong']:.1%} wrong", picture))


class ClassEvidence(_Evidence):
    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            row: dict[str, Any] = {}
            if len(sample.get("gt_label", ())) == 1 and "pred_score" in sample:
                scores, label = sample["pred_score"], int(sample["gt_label"])
                row = {"index": sample.get("sample_idx"), "label": label}
                row.update(found=int(scores.argmax()), score=float(scores.max()))
                row.update(chance=float(scores[label]))
            self.results.append(row)

    def describe(self, page: Page) -> None:
        if not (self.rows and self.classes):
            return
        counts = np.zeros((len(self.classes),) * 2, np.int64)
        for row in self.rows:
            counts[row["label"], row["found"]] += 1
        _add_confusions(page, self.classes, counts, "images")
        wrong = [row for row in self.rows if row["label"] != row["found"]]
        page.cases_note = "The mistakes that gave the label the least probability. " + (
            "Such an image may be labelled wrongly." if wrong else "There are none."
        )
        for row in sorted(wrong, key=lambda row: row["chance"])[:24]:
            record = self.dataset.get_data_info(row["index"])
            try:
                image = record["img"] if "img" in record else image_of(record)
            except UserError:  # a stock data set may read other formats, or other places
                continue
            picture = ImageOps.pad(backdrop(image, _THUMBNAIL), (_THUMBNAIL,) * 2, color="white")
            label, found = self.classes[row["label"]], self.classes[row["found"]]
            caption = f"labelled {label}; predicted {found}, at {row['score']:.0%}"
            name = Path(record.get("img_path") or f"image {row['index']}").name
            page.cases.append(Case(name, caption, picture))


def _add_confusions(page: Page, classes: Sequence[str], counts: np.ndarray, unit: str) -> None:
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

    shown, wrong = np.arange(len(classes)), counts - np.diag(right)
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
