"""An object's mask, in memory that follows the object's size and not the image's."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
from pycocotools import mask as rle

from cmt_dense.data.labels.annotations import compressed
from cmt_dense.data.media.images import Size


class Patch(NamedTuple):
    left: int
    top: int
    runs: dict[str, Any]  # COCO's RLE of the mask's bounding box alone

    @classmethod
    def of(cls, bitmap: np.ndarray, left: int = 0, top: int = 0) -> Self:
        rows, columns = np.flatnonzero(bitmap.any(axis=1)), np.flatnonzero(bitmap.any(axis=0))
        y, bottom, x, right = (*rows[[0, -1]], *columns[[0, -1]]) if len(rows) else (0, 0, 0, 0)
        inside = np.asfortranarray(bitmap[y : bottom + 1, x : right + 1], np.uint8)
        return cls(left + int(x), top + int(y), rle.encode(inside))

    @classmethod
    def from_coco(cls, mask: Any, size: Size) -> Self:
        return cls.of(rle.decode(compressed(mask, size)))

    @classmethod
    def joined(cls, patches: Sequence["Patch"]) -> Self:
        boxes = np.array([patch.box for patch in patches])
        box = (*boxes[:, :2].min(axis=0).tolist(), *boxes[:, 2:].max(axis=0).tolist())
        bitmap = np.zeros((box[3] - box[1], box[2] - box[0]), bool)
        for patch in patches:
            bitmap |= patch.within(box)
        return cls.of(bitmap, *box[:2])

    @property
    def bitmap(self) -> np.ndarray:
        """Of its own box."""
        return rle.decode(self.runs).astype(bool)

    @property
    def box(self) -> tuple[int, int, int, int]:
        height, width = self.runs["size"]
        return self.left, self.top, self.left + width, self.top + height

    def within(self, box: Sequence[int]) -> np.ndarray:
        """The mask over any (left, top, right, bottom) of the image."""
        canvas = np.zeros((box[3] - box[1], box[2] - box[0]), bool)
        left, top = np.maximum(box[:2], self.box[:2])
        right, bottom = np.minimum(box[2:], self.box[2:])
        if left < right and top < bottom:
            part = self.bitmap[top - self.top : bottom - self.top]
            part = part[:, left - self.left : right - self.left]
            canvas[top - box[1] : bottom - box[1], left - box[0] : right - box[0]] = part
        return canvas

    def moved(self, x: int, y: int) -> Self:
        return self._replace(left=self.left + x, top=self.top + y)

    def scaled(self, x: float, y: float) -> Self:
        left, top = int(self.left * x), int(self.top * y)
        size = (max(1, round(self.box[2] * x) - left), max(1, round(self.box[3] * y) - top))
        return self.of(cv2.resize(self.bitmap.astype(np.uint8) * 255, size) > 127, left, top)

    def to_coco(self, size: Size) -> dict[str, Any]:
        """The RLE of the whole image, found without drawing it."""
        width, height = size
        padded = np.pad(self.bitmap, ((1, 1), (0, 0)))
        columns, rows = np.nonzero((padded[1:] != padded[:-1]).T)
        edges, uses = np.unique(
            (columns + self.left) * height + rows + self.top, return_counts=True
        )
        # A run that goes on at the top of the next column has no edge there.
        edges = edges[(uses == 1) & (edges < width * height)]
        counts = np.diff([0, *edges, width * height]).tolist()
        runs = rle.frPyObjects({"size": [height, width], "counts": counts}, height, width)
        return {"size": [height, width], "counts": runs["counts"].decode()}
