"""Averages a grid of keys down to at most `max_keys`, which makes attention's time linear.

It is written as two matrices and without branches on sizes, so one export serves every image.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cmt_dense.models.layers import is_traced


class Pooling(NamedTuple):
    down: Tensor  # [pooled rows, rows]
    across: Tensor  # [pooled columns, columns]


def pooling_for(rows: int, columns: int, max_keys: int | None, like: Tensor) -> Pooling | None:
    """Returns the matrices that pool the keys down to `max_keys`, or None if none are needed."""
    if max_keys is None or (not is_traced() and rows * columns <= max_keys):
        return None
    new_rows, new_columns = pooled_grid(rows, columns, max_keys)
    return Pooling(_averager(rows, new_rows, like), _averager(columns, new_columns, like))


def pooled_grid(rows: Any, columns: Any, max_keys: int) -> tuple[int, int]:
    """Returns the pooled (rows, columns), of nearly the same aspect ratio as the grid.

    While tracing, the sizes are tensors.
    """
    # Adding 0.5 keeps the root of a perfect square from being rounded down to the integer below.
    root = (max_keys * rows // columns + 0.5) ** 0.5
    root = root.long() if isinstance(root, Tensor) else torch.sym_int(root)
    new_rows = _within(root, _within(rows, max_keys))
    return new_rows, _within(max_keys // new_rows, columns)


def pooled(grid: Tensor, pooling: Pooling) -> Tensor:
    """Averages a grid [batch, rows, columns, channels] down with the pooling's two matrices."""
    down, across = (matrix.to(grid.dtype) for matrix in pooling)
    return across @ (down @ grid.transpose(1, 2)).transpose(1, 2)


def _within(size: Any, most: Any) -> Any:
    if isinstance(size, Tensor):
        return size.clamp(min=1).clamp(max=most)
    return torch.sym_min(torch.sym_max(size, 1), most)


def _averager(old: int, new: int, like: Tensor) -> Tensor:
    """Returns a [new, old] matrix of the fraction of each new cell that each old one covers."""
    new_starts = torch.arange(new, device=like.device)[:, None] * old
    old_starts = torch.arange(old, device=like.device) * new
    ends = torch.minimum(new_starts + old, old_starts + new)
    return (ends - torch.maximum(new_starts, old_starts)).clamp(min=0).to(like.dtype) / old
