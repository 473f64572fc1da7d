"""Converts a data set for each contender of accuracy_benchmark.py, and scores all of them alike."""

import json
from abc import ABC, abstractmethod
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import cmt_dense
from cmt_dense.errors import UserError
from cmt_dense.files import write_atomically
from cmt_dense.media.masks import IGNORED


@dataclass(frozen=True)
class Data(ABC):
    """A data set with the same splits in two copies: `ours`, and `yolo` for Ultralytics."""

    folder: Path
    task: str

    LAYOUTS: ClassVar[tuple[str, str]]  # of those two copies
    PREDICTIONS: ClassVar[str]  # what `cmt-dense predict` calls the results that are scored

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def ours(self) -> Path:
        return self.folder / self.LAYOUTS[0]

    @property
    def yolo(self) -> Path:
        return self.folder / "yolo"

    def images(self, split: str) -> Path:
        return self.ours / "images" / split

    @abstractmethod
    def truth(self, split: str) -> Path: ...

    @abstractmethod
    def scores(self, split: str, predictions: Path) -> dict[str, float]:
        """Returns figures from 0 to 1. The first is the one by which contenders are compared."""


class Objects(Data):
    LAYOUTS = ("coco", "yolo")
    PREDICTIONS = "predictions.json"

    def truth(self, split: str) -> Path:
        return self.ours / "annotations" / f"instances_{split}.json"

    def scores(self, split: str, predictions: Path) -> dict[str, float]:
        if not (rows := json.loads(predictions.read_bytes())):
            return {"AP": 0.0, "AP50": 0.0}
        with redirect_stdout(None):
            labels = COCO(self.truth(split))
            kind = "segm" if self.task == "instance" else "bbox"
            scoring = COCOeval(labels, labels.loadRes(rows), kind)
            scoring.evaluate()
            scoring.accumulate()
            scoring.summarize()
        return {"AP": float(scoring.stats[0]), "AP50": float(scoring.stats[1])}


class Masks(Data):
    LAYOUTS = ("masks", "masks")
    PREDICTIONS = "masks"

    def truth(self, split: str) -> Path:
        return self.ours / "masks" / split

    def scores(self, split: str, predictions: Path) -> dict[str, float]:
        overlaps, unions = np.zeros((2, IGNORED + 1))
        for file in self.truth(split).glob("*.png"):
            right, found = (np.asarray(Image.open(x)) for x in (file, predictions / file.name))
            right, found = right[right != IGNORED], found[right != IGNORED]
            overlaps += np.bincount(right[right == found], minlength=len(unions))
            unions += np.bincount(np.append(right, found[right != found]), minlength=len(unions))
        return {"mIoU": float(np.mean(overlaps[unions > 0] / unions[unions > 0]))}


_BY_TASK: dict[str, type[Data]] = {"detection": Objects, "instance": Objects, "semantic": Masks}


def prepared(source: Path, out: Path) -> Data:
    """Checks and converts `source`, unless an earlier run has."""
    folder = out / source.name
    record = folder / "task.txt"
    task = record.read_text("utf-8") if record.exists() else cmt_dense.check(source).task
    if task not in _BY_TASK:
        raise UserError(f"{source}: is for the task {task}, which the benchmark does not score")
    data = _BY_TASK[task](folder, task)
    for copy, layout in zip((data.ours, data.yolo), data.LAYOUTS, strict=True):
        if not copy.exists():
            cmt_dense.convert(source, to=layout, out=copy)
    write_atomically(record, task)
    return data
