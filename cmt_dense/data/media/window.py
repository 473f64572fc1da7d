"""Cuts a window from a huge image, which is decoded once, into a file that can be read in parts."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from cmt_dense.data.media.header import Size
from cmt_dense.writing import writing_to

_REMEDY = "--tile keeps each image there, uncompressed, until the training ends"


class Window(NamedTuple):
    left: int
    top: int
    size: Size
    whole: Size  # of its image
    cache: Path

    def cut(self, key: object, decode: Callable[[], np.ndarray], fill: int = 0) -> np.ndarray:
        """`key` stands for what `decode` gives. Past a small image's edge, it holds `fill`."""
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
