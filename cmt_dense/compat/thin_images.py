"""Keeps a side of one pixel where resizing a very thin image would round it to none.

OpenCV refuses such a size. Can go when mmcv's resizing has that floor.
"""

from typing import Any

from mmcv.image import geometric


def install() -> None:
    stock = geometric._scale_size

    def scale_size(*args: Any, **options: Any) -> tuple[int, ...]:
        return tuple(max(side, 1) for side in stock(*args, **options))

    geometric._scale_size = scale_size
