"""`test --show-dir`: each image's labels beside its predictions.

The stock hooks read the image by themselves, wrongly for 16 bits and some EXIF rotations, and
their font lacks most scripts.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import get_rank, get_world_size
from mmengine.hooks import Hook
from PIL import Image

from cmt_dense.data.images import read_image
from cmt_dense.data.mask_labels import IGNORED
from cmt_dense.viz.boxes import Box, contact_sheet, draw_boxes, fitted, titled
from cmt_dense.viz.masks import draw_labels, draw_masks, with_legend

_SIDES = (400, 1600)  # the least and most of an image's longer side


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
        for sample in outputs:
            path, size = Path(sample.img_path), tuple(sample.ori_shape[::-1])
            image = Image.fromarray(read_image(path, size))
            image = fitted(image, int(np.clip(max(size), *_SIDES)))
            draw = self._labels if "pred_sem_seg" in sample else self._objects
            name = path.name
            if name in self._names:  # of an image in another folder
                name = f"{path.stem}_{batch_idx * get_world_size() + get_rank()}{path.suffix}"
            self._names.add(name)
            draw(image, sample, classes).save(self.folder / name)

    def _objects(self, image: Image.Image, sample: Any, classes: Sequence[str]) -> Image.Image:
        found = sample.pred_instances.cpu()
        found = found[found.scores >= self.score_threshold]
        sides = {"labels": sample.get("gt_instances"), "predictions": found[found.scores.argsort()]}
        scale = np.tile(np.divide(image.size, sample.ori_shape[::-1]), 2)
        pictures = []
        for title, objects in sides.items():
            labels = objects.labels.tolist() if objects is not None and "labels" in objects else []
            boxes, masks = [], []
            for row, label in enumerate(labels):
                corners = getattr(objects.bboxes, "tensor", objects.bboxes)[row].cpu().numpy()
                left, top, right, bottom = corners * scale
                score = f" {objects.scores[row]:.2f}" if "scores" in objects else ""
                boxes.append(
                    Box((left, top, right - left, bottom - top), label, classes[label] + score)
                )
            if labels and "masks" in objects:
                bitmaps = objects.masks
                bitmaps = (
                    bitmaps.to_ndarray() if hasattr(bitmaps, "to_ndarray") else bitmaps.numpy()
                )
                masks = list(zip(bitmaps, labels, strict=True))
            pictures.append(titled(draw_boxes(draw_masks(image, masks, 0.4), boxes), title))
        return contact_sheet(pictures, columns=2)

    def _labels(self, image: Image.Image, sample: Any, classes: Sequence[str]) -> Image.Image:
        sides = {"labels": sample.get("gt_sem_seg"), "predictions": sample.pred_sem_seg}
        maps = {
            title: side.data[0].cpu().numpy() for title, side in sides.items() if side is not None
        }
        pictures = [titled(draw_labels(image, labels), title) for title, labels in maps.items()]
        shown = {int(label) for labels in maps.values() for label in np.unique(labels)} - {IGNORED}
        names = {label: classes[label] for label in sorted(shown)}
        return with_legend(contact_sheet(pictures, len(pictures)), names)
