"""Keeps decoded training images: first in memory, and then in a temporary file."""

import os
import pickle
import shutil
import tempfile
import weakref
from contextlib import suppress
from typing import IO, Any, Generic, TypeVar

from torch.utils.data import get_worker_info

Entry = TypeVar("Entry")

# Both are for all of a loader's workers together.
_MEMORY_BYTES = 2**30
_FILE_BYTES = 2**33
_SPARE_BYTES = 10 * 2**30  # of the disk, which stay free for the run and for others


class ImageCache(Generic[Entry]):
    """Gives back exactly what was put in, while there is room. Nothing is ever evicted.

    A mosaic reads four images, and reading one back takes far less time than decoding it. The file
    has no name, so even a killed process leaves nothing behind.
    """

    def __init__(self) -> None:
        self._in_memory: dict[int, Entry] = {}
        self._memory_bytes = 0
        self._offsets: dict[int, int] = {}
        self._file: IO[bytes] | None = None
        self._process = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a spawned worker starts with nothing

    def get(self, index: int) -> Entry | None:
        if self._process != os.getpid():  # a forked worker must not move its parent's file
            self._process, self._file, self._offsets = os.getpid(), None, {}
        if self._file is None or index not in self._offsets:
            return self._in_memory.get(index)
        self._file.seek(self._offsets[index])
        return pickle.load(self._file)

    def put(self, index: int, entry: Entry, size: int) -> None:
        """Keeps an entry of about `size` bytes, which `get` did not find."""
        workers = getattr(get_worker_info(), "num_workers", 1)
        if self._memory_bytes < _MEMORY_BYTES / workers:
            self._in_memory[index] = entry
            self._memory_bytes += size
            return
        with suppress(OSError):  # the image is then decoded again
            if shutil.disk_usage(tempfile.gettempdir()).free < _SPARE_BYTES:
                return
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the cache)
                weakref.finalize(self, self._file.close)
            if (end := self._file.seek(0, os.SEEK_END)) < _FILE_BYTES / workers:
                pickle.dump(entry, self._file, pickle.HIGHEST_PROTOCOL)
                self._file.flush()
                self._offsets[index] = end
