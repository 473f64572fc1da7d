"""Each image's labels beside its predictions, for `test --show-dir` and the report.

The stock hooks read the image by themselves, wrongly for 16 bits and some EXIF rotations, and
their font lacks most scripts.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import get_rank, get_world_size
from mmengine.hooks import Hook
from PIL import Image

from cmt_dense.data.images import read_image
from cmt_dense.data.predictions import Classification, Detections, Segmentation
from cmt_dense.viz.boxes import contact_sheet, titled
from cmt_dense.viz.masks import with_legend

_SIDES = (400, 1600)  # the least and most of an image's longer side


def compare_objects(
    image: np.ndarray, truth: Detections, found: Detections, side: int
) -> Image.Image:
    sides = {"labels": truth, "predictions": found}
    return contact_sheet([titled(sides[title].draw(image, side), title) for title in sides], 2)


def compare_labels(
    image: np.ndarray, truth: Segmentation | None, found: Segmentation, side: int
) -> Image.Image:
    sides = {"labels": truth, "predictions": found} if truth else {"predictions": found}
    pictures = [titled(sides[title].paint(image, side), title) for title in sides]
    return with_legend(contact_sheet(pictures, len(pictures)), found.legend(*sides.values()))


class PicturesHook(Hook):
    def __init__(self, folder: Path, score_threshold: float = 0.3) -> None:
        self.folder = folder
        self.score_threshold = score_threshold
        self._names: set[str] = set()

    def after_test_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Sequence[Any] = ()
    ) -> None:
        classes = runner.test_dataloader.dataset.metainfo["classes"]
        self.folder.mkdir(parents=True, exist_ok=True)
        for row, sample in enumerate(outputs):
            path = Path(sample.img_path)
            name = path.name
            if name in self._names:  # of an image in another folder
                number = (
                    batch_idx * get_world_size() + get_rank()
                ) * runner.test_dataloader.batch_size
                name = f"{path.stem}_{number + row}{path.suffix}"
            self._names.add(name)
            self._draw(path, sample, classes).save(self.folder / name)

    def _draw(self, path: Path, sample: Any, classes: Sequence[str]) -> Image.Image:
        size = (sample.ori_shape[1], sample.ori_shape[0])
        image, side = read_image(path, size), int(np.clip(max(size), *_SIDES))
        if "pred_score" in sample:
            picture = Classification(classes, sample.pred_score.cpu().numpy()).draw(image, side)
            return titled(picture, f"label: {classes[int(sample.gt_label)]}")
        if "pred_sem_seg" in sample:
            labelled = sample.get("gt_sem_seg")
            truth = labelled and Segmentation(classes, labelled.data[0].cpu().numpy())
            found = Segmentation(classes, sample.pred_sem_seg.data[0].cpu().numpy())
            return compare_labels(image, truth, found, side)
        objects = Detections.of(sample.pred_instances, size, classes)
        objects = replace(objects, threshold=self.score_threshold)
        labels = Detections.of(sample.get("gt_instances"), size, classes)
        return compare_objects(image, labels, objects, side)
