"""Biased attention for CUDA, in Triton. It has run only in Triton's interpreter, not on a GPU.

Its arguments are those of `kernels.attention`, except that `factor` [keys, rank], the Kronecker
product of `down` and `across`, replaces those two.
"""

import math
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from cmt_dense.errors import UserError
from cmt_dense.kernels.attention import keep
from cmt_dense.kernels.calling import ANY_DEVICE, operator, require_shapes
from cmt_dense.kernels.candidates import VARIABLE

_ENOUGH_PROGRAMS = 1024  # to fill a large GPU several times over
_LEAST_SIDE = 16  # the smallest side of a matrix that `tl.dot` takes


def native(q: Tensor, k: Tensor, v: Tensor, table: Tensor, factor: Tensor) -> Tensor:
    # Centre the table, so that half precision keeps its detail. The result is the same, because
    # each row of `factor` sums to 1 and softmax ignores a constant.
    table = table - table.mean(dim=2, keepdim=True).detach()
    return triton_attention(q, *(x.to(q.dtype) for x in (k, v, table, factor)))[0]


def constants(width: int, rank: int, dtype: torch.dtype) -> dict[str, int]:
    padded, padded_rank = (max(_LEAST_SIDE, 1 << (n - 1).bit_length()) for n in (width, rank))
    tile = 64 if dtype.itemsize * (padded + padded_rank) <= 384 else 32  # to fit shared memory
    sizes = {"WIDTH": width, "PADDED": padded, "RANK": rank, "PADDED_RANK": padded_rank}
    return sizes | {"QUERIES": tile, "KEYS": tile}


def _results(q: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    return q.new_empty(q.shape), q.new_empty(batch, heads, queries, dtype=torch.float32)


@operator(_results, ANY_DEVICE)  # any device, because Triton's interpreter takes CPU tensors
def triton_attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, factor: Tensor
) -> tuple[Tensor, Tensor]:
    _Launcher(q, k, v, table, factor).over_queries("attend", *(results := _results(q)))
    return results


@operator(lambda *inputs: tuple(x.new_empty(x.shape) for x in inputs[:4]), ANY_DEVICE)
def triton_attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    factor: Tensor,
    out: Tensor,
    totals: Tensor,
    gradient: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    launcher = _Launcher(q, k, v, table, factor)
    # Softmax's backward pass subtracts out·gradient from the gradient of each weight.
    means = (out.float() * gradient).sum(dim=3).transpose(1, 2).contiguous()
    require_shapes("attention", gradient=(gradient, q.shape), totals=(totals, means.shape))
    saved = gradient.to(q.dtype).contiguous(), totals.contiguous(), means
    d_q = q.new_empty(q.shape)
    d_table = means.new_empty(len(q), *table.shape)
    launcher.over_queries("by_queries", *saved, d_q, d_table)
    # There are too few tiles of keys to fill a GPU, so the queries are split into shares too.
    tiles = launcher.key_tiles
    parts = launcher.parts
    shares = min(math.ceil(_ENOUGH_PROGRAMS / (tiles * parts)), launcher.query_tiles)
    d_k, d_v = (means.new_empty(shares, *k.shape) for _ in range(2))
    launcher.run("by_keys", (tiles, parts, shares), *saved, d_k, d_v)
    d_k, d_v, d_table = (x.sum(0).to(q.dtype) for x in (d_k, d_v, d_table))
    return d_q, d_k, d_v, d_table


class _Launcher:
    def __init__(self, q: Tensor, k: Tensor, v: Tensor, table: Tensor, factor: Tensor) -> None:
        (batch, queries, heads, width) = q.shape
        (keys, rank) = factor.shape
        key_shape = (batch, keys, heads, width)
        table_shape = (heads, queries, rank)
        require_shapes("attention", k=(k, key_shape), v=(v, key_shape), table=(table, table_shape))
        self.inputs = [x.contiguous() for x in (q, k, v, table, factor)]
        self.sizes = (queries, keys, heads, width**-0.5)
        self.parts = batch * heads
        self.constants = constants(width, rank, q.dtype)
        self.query_tiles = math.ceil(queries / self.constants["QUERIES"])
        self.key_tiles = math.ceil(keys / self.constants["KEYS"])

    def over_queries(self, name: str, *arrays: Tensor) -> None:
        self.run(name, (self.query_tiles, self.parts), *arrays)

    def run(self, name: str, grid: tuple[int, ...], *arrays: Tensor) -> None:
        if find_spec("triton") is None:
            raise UserError(f"{VARIABLE}=triton needs Triton, which PyTorch brings on Linux")
        program = getattr(import_module("cmt_dense.kernels.triton_programs"), name)
        with torch.cuda.device_of(self.inputs[0]):
            program[grid](*self.inputs, *arrays, *self.sizes, **self.constants, num_stages=2)


@once_differentiable
def _backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *triton_attention_backward(*ctx.saved_tensors, gradient), None


triton_attention.register_autograd(_backward, keep)
