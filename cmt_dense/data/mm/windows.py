"""Trains on windows of huge images, each of which is decoded only once."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from filelock import FileLock

from cmt_dense.data.labels.mask_labels import MaskCoding
from cmt_dense.data.labels.named_masks import DrawnMask, size_of
from cmt_dense.files import writing_to
from cmt_dense.media.header import Size
from cmt_dense.structures import Patch, Record

_REMEDY = "--tile keeps each image there, uncompressed, until the training ends"

Cell = tuple[int, int]  # column, row

_LEAST_VISIBLE = 0.25  # a piece is ignored below this share of what the window has room for
_LEAST_SIDE = 2  # of such a piece, below which it is not even worth ignoring
_BACKGROUND_SHARE = 0.25  # the share of a mostly empty image's samples that are empty cells


class Window(NamedTuple):
    left: int
    top: int
    size: Size
    whole: Size  # the size of the whole image
    cache: Path

    def cut(self, key: object, decode: Callable[[], np.ndarray], fill: int = 0) -> np.ndarray:
        """Cuts this window from the array that `decode` returns, which is cached under `key`.

        Any part of the window that lies past the edge of a small image is set to `fill`.
        """
        # Mapped anew each time, so that the pages that were read count as no process's memory.
        whole = np.load(self._stored(key, decode), mmap_mode="r")
        part = whole[self.top : self.top + self.size[1], self.left : self.left + self.size[0]]
        window = np.full((self.size[1], self.size[0], *whole.shape[2:]), fill, whole.dtype)
        window[: part.shape[0], : part.shape[1]] = part
        return window

    def _stored(self, key: object, decode: Callable[[], np.ndarray]) -> Path:
        path = self.cache / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.npy"
        if path.is_file():
            return path
        with writing_to(self.cache, _REMEDY):
            self.cache.mkdir(parents=True, exist_ok=True)
            # One lock for all images, so that the workers do not each hold one at once.
            with FileLock(self.cache / "lock"):
                if not path.is_file():
                    np.save(partial := self.cache / "partial.npy", decode())
                    partial.replace(path)
        return path


@dataclass(frozen=True)
class Windows:
    """Turns each huge image of a training set into as many samples as it has room for windows.

    A sample is a cell of a grid. Each time it is used, its window lies at random around that cell.
    """

    size: Size
    cache: Path

    @classmethod
    def from_config(cls, values: Mapping[str, Any] | None) -> Self | None:
        return cls(tuple(values["size"]), Path(values["cache"])) if values else None

    def over_objects(self, records: Sequence[Record]) -> list[Record]:
        """Returns the samples of each record, with only the objects that each window can reach."""
        samples = []
        for record in records:
            whole = (record["width"], record["height"])
            near = defaultdict(list)
            centred = set[Cell]()
            for instance in record["instances"]:
                box = np.reshape(instance["bbox"], (2, 2))
                instance = _compact(instance, whole)
                centred.update(self._cells_between(box.mean(axis=0), box.mean(axis=0), whole))
                for cell in self._cells_between(box[0] - self.size, box[1] + self.size, whole):
                    near[cell].append(instance)
            empty = [cell for cell in self._cells(whole) if cell not in centred]
            count = math.ceil(len(centred) * _BACKGROUND_SHARE / (1 - _BACKGROUND_SHARE))
            count = min(max(1, count), len(empty))
            for cells in (
                *([cell] for cell in sorted(centred)),
                *(empty[n::count] for n in range(count)),
            ):
                choices = [(cell, near.get(cell, [])) for cell in cells]
                samples.append({**record, "instances": [], "whole": whole, "choices": choices})
        return samples

    def over_masks(self, records: Sequence[Record], labels: MaskCoding) -> list[Record]:
        samples = []
        for record in records:
            whole = size_of(record["mask"])
            mask = record["mask"]
            if isinstance(mask, DrawnMask):  # drawn now, or each sample would carry every polygon
                key = (record["img_path"], labels)
                self._window((0, 0), whole).cut(key, partial(labels.read, mask))
                record = {**record, "mask": replace(mask, shapes=())}
            samples += [
                {**record, "whole": whole, "choices": [(c, [])]} for c in self._cells(whole)
            ]
        return samples

    def draw(self, record: Record) -> Record:
        choices = record.pop("choices")
        cell, instances = choices[np.random.randint(len(choices))]
        whole = record.pop("whole")
        centre = (cell + np.random.random(2)) * whole / self._grid(whole)
        room = np.maximum(np.subtract(whole, self.size), 0)
        window = self._window(np.clip(centre - np.divide(self.size, 2), 0, room), whole)
        if "instances" in record:
            record["instances"] = [p for each in instances for p in _piece(each, window)]
        return record | {"window": window, "width": self.size[0], "height": self.size[1]}

    def _window(self, corner: Any, whole: Size) -> Window:
        return Window(int(corner[0]), int(corner[1]), self.size, whole, self.cache)

    def _grid(self, whole: Size) -> np.ndarray:
        return np.maximum(1, np.round(np.divide(whole, self.size))).astype(int)

    def _cells(self, whole: Size) -> Iterator[Cell]:
        return self._cells_between(np.zeros(2), np.array(whole), whole)

    def _cells_between(self, start: np.ndarray, end: np.ndarray, whole: Size) -> Iterator[Cell]:
        grid = self._grid(whole)
        first, last = (
            np.clip(point * grid // whole, 0, grid - 1).astype(int) for point in (start, end)
        )
        return product(range(first[0], last[0] + 1), range(first[1], last[1] + 1))


def _compact(instance: Record, whole: Size) -> Record:
    """Replaces an RLE mask with a `Patch`, so that no later step decodes the whole image's mask."""
    mask = instance.get("mask")
    if isinstance(mask, dict):
        return {**instance, "mask": Patch.from_coco(mask, whole)}
    return instance


def _piece(instance: Record, window: Window) -> Iterator[Record]:
    """Yields the part of an object that lies in the window, if there is any."""
    size = window.size
    offset = (window.left, window.top)
    box = np.reshape(instance["bbox"], (2, 2)) - offset
    seen = box.clip(0, size)
    piece = dict(instance)
    least_area = _LEAST_VISIBLE * np.minimum(box[1] - box[0], size).prod()
    sides = seen[1] - seen[0]
    if sides.min() < _LEAST_SIDE and sides.prod() < least_area:
        return
    mask = instance.get("mask")
    if isinstance(mask, Patch):
        patch = Patch.of(mask.within((*offset, *np.add(offset, size))))
        piece["mask"] = patch.to_coco(size)
    elif mask:
        piece["mask"] = [(np.reshape(points, (-1, 2)) - offset).ravel().tolist() for points in mask]
    if mask and not np.array_equal(seen, box):
        patch = patch if isinstance(mask, Patch) else Patch.from_coco(piece["mask"], size)
        if not patch.bitmap.any():
            return
        seen = np.reshape(patch.box, (2, 2))
    is_sliver = np.prod(seen[1] - seen[0]) < least_area
    piece["ignore_flag"] = int(instance["ignore_flag"] or is_sliver)
    yield piece | {"bbox": seen.ravel().astype(float).tolist()}
