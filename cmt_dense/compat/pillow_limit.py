"""Raises Pillow's limit on pixels while we read an image, and at no other time.

The limit guards the rest of the program too. Can go when `Image.open` takes a limit.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

from PIL import Image

_lock = Lock()
_saved: list[int | None] = []  # an entry for each reader; the first is the program's own limit


@contextmanager
def allowing_pixels(count: int) -> Iterator[None]:
    with _lock:
        _saved.append(Image.MAX_IMAGE_PIXELS)
        if Image.MAX_IMAGE_PIXELS is not None:
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, count)
    try:
        yield
    finally:
        with _lock:
            Image.MAX_IMAGE_PIXELS = _saved.pop()
