"""A segmenter's part of the report: confusions, and the worst images."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cmt_dense.data.datasets.load_image import rule_of
from cmt_dense.data.media.images import read_image
from cmt_dense.data.predictions import Segmentation, shrunk_labels
from cmt_dense.errors import UserError
from cmt_dense.tasks.confusions import Gatherer, add_confusions
from cmt_dense.viz.boxes import side_by_side
from cmt_dense.viz.masks import with_legend
from cmt_dense.viz.report import Case, Page

_SIDE = 548


class PixelEvidence(Gatherer):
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
        add_confusions(page, self.classes, counts.reshape(len(self.classes), -1), "pixels")
        page.cases_note = "By the share of their labelled pixels that are wrong."
        for row in sorted(self.rows, key=lambda row: -row["wrong"])[:12]:
            try:
                image = read_image(Path(row["path"] or ""), row["size"], rule_of(self.dataset))
            except UserError:  # a stock data set may read other formats, or other places
                continue
            shape, packed = row["maps"]
            maps = np.frombuffer(zlib.decompress(packed), np.uint16).reshape(shape)
            truth, found = (Segmentation(self.classes, each) for each in maps)
            picture = compare_labels(image, truth, found, _SIDE)
            page.cases.append(Case(Path(row["path"]).name, f"{row['wrong']:.1%} wrong", picture))


def compare_labels(
    image: np.ndarray, truth: Segmentation | None, found: Segmentation, side: int
) -> Image.Image:
    sides = {"labels": truth, "predictions": found} if truth else {"predictions": found}
    pictures = {title: labels.paint(image, side) for title, labels in sides.items()}
    return with_legend(side_by_side(pictures), found.legend(*sides.values()))
