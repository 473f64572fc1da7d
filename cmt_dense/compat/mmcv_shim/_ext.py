"""Installed by cmt-dense as mmcv/_ext.py, in place of the compiled operators mmcv-lite lacks.

Python prefers a compiled `_ext` in the same folder, so a full mmcv is never overridden.
"""

from collections.abc import Callable
from typing import Any


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("__"):
        raise AttributeError(name)
    from cmt_dense.compat.ops import find_operator

    return find_operator(name)
