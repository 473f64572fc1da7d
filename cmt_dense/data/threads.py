"""Reads many files at once. The decoders release Python's lock."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cmt_dense.console import progress
from cmt_dense.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 8
_QUEUED = 512


def each(
    read: Callable[[Item], Result], items: Sequence[Item], title: str
) -> Iterator[tuple[Item, Result | UserError]]:
    """Each item with its result, or with the reason that it has none."""

    def attempt(item: Item) -> Result | UserError:
        try:
            return read(item)
        except UserError as error:
            return UserError(str(error))  # without the traceback, which holds the pixels

    pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
    try:
        with progress(title, len(items), "file", delay=3) as bar:
            for start in range(0, len(items), _QUEUED):
                chunk = items[start : start + _QUEUED]
                for item, result in zip(chunk, pool.map(attempt, chunk), strict=True):
                    bar.update()
                    yield item, result
    finally:
        pool.shutdown(cancel_futures=True)
