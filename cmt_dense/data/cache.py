"""Lets a command's checks, data sets and metrics share one reading of each file."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Result = TypeVar("Result")

_results: ContextVar[dict[Hashable, Any] | None] = ContextVar("results", default=None)


@contextmanager
def reading_once() -> Iterator[None]:
    """Makes `once` cache its results inside the block.

    Leave the block before training starts, so that gigabytes of parsed annotations are freed.
    """
    token = _results.set({} if (outer := _results.get()) is None else outer)
    try:
        yield
    finally:
        _results.reset(token)


def once(key: Hashable, read: Callable[[], Result]) -> Result:
    """Returns `read()`, cached under `key` inside a `reading_once` block."""
    results = _results.get()
    if results is None:
        return read()
    if key not in results:
        results[key] = read()
    return results[key]
