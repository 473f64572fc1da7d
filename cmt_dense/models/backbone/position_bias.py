"""A stage's attention bias at any input size, as two thin factors.

The learned table is [heads, queries, keys] at the native size. Bicubic resizing is linear, so the
resized table is `query @ key.T`: `query` is the table resized over its queries alone, and `key`
is the matrix that resizes its keys. Their shared side, the rank, is the number of native keys.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmt_dense.models.backbone.key_pooling import Pooling, pooled, pooling_for

BIAS_RESIZES = ("grid", "flat")


class BiasFactors(NamedTuple):
    query: Tensor  # [heads, queries, rank]
    key: Tensor  # [keys, rank]
    key_axes: tuple[Tensor, Tensor] | None = None  # "grid" only; `key` is their Kronecker product
    whole: Tensor | None = None  # [heads, queries, keys], where that is small enough to keep
    pooling: Pooling | None = None  # to apply to the keys; `key` is already pooled
    is_zero: bool = False


class PositionBias(nn.Module):
    def __init__(self, heads: int, native_side: int, reduction: int, resize: str) -> None:
        super().__init__()
        self.native_side = native_side
        self.reduction = reduction
        self.resize = resize
        self.table = nn.Parameter(
            torch.zeros(heads, native_side**2, (native_side // reduction) ** 2)
        )

    def forward(self, height: int, width: int, max_keys: int | None = None) -> BiasFactors:
        """Returns the bias factors for a map of this size. They are cheap, so none are cached."""
        # Half precision cannot tell the positions of a large map apart.
        table = self.table.to(torch.promote_types(self.table.dtype, torch.float32))
        resize = self._resize_grids if self.resize == "grid" else self._resize_flat
        pooling = pooling_for(height // self.reduction, width // self.reduction, max_keys, table)
        return resize(table, height, width, pooling)

    def _resize_grids(
        self, table: Tensor, height: int, width: int, pooling: Pooling | None
    ) -> BiasFactors:
        side = self.native_side
        key_side = self.native_side // self.reduction
        heads, _, rank = table.shape
        # Resize by matrix products: the gradient of F.interpolate is not deterministic on CUDA.
        query = _resizer(side, width, table) @ table.view(heads, side, side, rank)
        query = _resizer(side, height, table) @ query.flatten(2)
        rows = _resizer(key_side, height // self.reduction, table)
        columns = _resizer(key_side, width // self.reduction, table)
        if pooling is not None:
            rows = pooling.down @ rows
            columns = pooling.across @ columns
        key = (rows[:, None, :, None] * columns[:, None]).view(-1, rank)  # ONNX lacks torch.kron
        return BiasFactors(query.view(heads, -1, rank), key, (rows, columns), pooling=pooling)

    def _resize_flat(
        self, table: Tensor, height: int, width: int, pooling: Pooling | None
    ) -> BiasFactors:
        queries = height * width
        key = _resizer(table.shape[2], queries // self.reduction**2, table)
        if pooling is not None:
            grid = key.view(1, height // self.reduction, -1, table.shape[2])
            key = pooled(grid, pooling).flatten(0, 2)
        return BiasFactors(_resize_rows(table, queries), key, pooling=pooling)

    def extra_repr(self) -> str:
        return f"{list(self.table.shape)}, resize={self.resize!r}"


class NoPositionBias(nn.Module):
    """Gives a bias of zero, for the paper's ablation."""

    zeros: Tensor

    def __init__(self, heads: int, reduction: int) -> None:
        super().__init__()
        self.reduction = reduction
        self.register_buffer("zeros", torch.zeros(heads, 1, 1), persistent=False)

    def forward(self, height: int, width: int, max_keys: int | None = None) -> BiasFactors:
        rows, columns = height // self.reduction, width // self.reduction
        if pooling := pooling_for(rows, columns, max_keys, self.zeros.float()):
            rows, columns = pooling.down.shape[0], pooling.across.shape[0]
        down, across, key = (self.zeros.new_ones(n, 1) for n in (rows, columns, rows * columns))
        query = self.zeros.repeat(1, height * width, 1)
        return BiasFactors(query, key, (down, across), pooling=pooling, is_zero=True)


def _resize_rows(matrices: Tensor, rows: int) -> Tensor:
    size = (rows, matrices.shape[-1])
    return F.interpolate(matrices[None], size, mode="bicubic", align_corners=False)[0]


def _resizer(old: int, new: int, like: Tensor) -> Tensor:
    """Returns the [new, old] matrix that resizes a column of values bicubically."""
    return _resize_rows(torch.eye(old, dtype=like.dtype, device=like.device)[None], new)[0]
