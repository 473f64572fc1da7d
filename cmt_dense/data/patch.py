"""An object's mask, in memory that follows the object's size and not the image's."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
from pycocotools import mask as rle

from cmt_dense.data.labels.annotations import compressed
from cmt_dense.data.media.header import Size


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
        """The whole image, which may be huge, is never drawn."""
        if not isinstance(mask, list):
            return cls._from_runs(_run_lengths(mask["counts"]), mask["size"][0])
        polygons = [np.reshape(polygon, (-1, 2)) for polygon in mask]
        points = np.concatenate(polygons)
        start = np.clip(np.floor(points.min(axis=0)) - 1, 0, np.subtract(size, 1)).astype(int)
        end = np.clip(np.ceil(points.max(axis=0)) + 1, start + 1, size).astype(int)
        moved = [(polygon - start).ravel().tolist() for polygon in polygons]
        return cls.of(rle.decode(compressed(moved, (end - start).tolist())), *start.tolist())

    @classmethod
    def _from_runs(cls, runs: Sequence[int], height: int) -> Self:
        """They go down each column in turn, and begin with the background."""
        if len(runs) < 2:
            return cls.of(np.zeros((1, 1), bool))
        left, above = divmod(runs[0], height)
        kept = [above, *runs[1 : len(runs) // 2 * 2]]
        flat = np.repeat(np.arange(len(kept)) % 2 == 1, kept)
        columns = np.pad(flat, (0, -len(flat) % height or height)).reshape(-1, height)
        return cls.of(columns.T, left, 0)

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


def _run_lengths(counts: Sequence[int] | str | bytes) -> Sequence[int]:
    """COCO packs each into letters of five bits, as a difference from the run before last."""
    if not isinstance(counts, str | bytes):
        return counts
    runs, value, shift = list[int](), 0, 0
    for letter in counts.encode() if isinstance(counts, str) else counts:
        has_more, bits = divmod(letter - ord("0"), 32)
        value, shift = value + (bits << shift), shift + 5
        if not has_more:
            value -= (bits >= 16) << shift
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
