"""Keeps the memory of one training step for the next."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # the names of mallopt's settings
_MOST_KEPT_BYTES = 2**30
_LARGEST_ON_HEAP = 2**25  # what glibc would reach by itself, had nothing been set


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc gives a step's maps back to the system, and the next step faults in every page anew."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
    libc.mallopt(_TRIM_THRESHOLD, _MOST_KEPT_BYTES)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_ON_HEAP)
        libc.malloc_trim(0)
