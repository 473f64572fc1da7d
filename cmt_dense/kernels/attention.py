"""Attention with a position bias, softmax(q·k / √width + bias)·v, that never stores the bias.

q and the result are [batch, queries, heads, width], and k and v are [batch, keys, heads, width].
The keys form a grid. `table` [heads, queries, rank] holds each query's bias over a smaller grid.
The matrices `down` [rows, table rows] and `across` [columns, table columns] resize that grid to
the keys' grid. These two get no gradient.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from cmt_dense.kernels.calling import call, operator, require_shapes

_WIDEST_VECTOR = 16
_LEAST_SHARE = 48  # the queries in one tile of the widest build


def plain(q: Tensor, k: Tensor, v: Tensor, table: Tensor, down: Tensor, across: Tensor) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[3])
    weights = (scores + table @ torch.kron(down, across).T).softmax(dim=3)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def native(q: Tensor, k: Tensor, v: Tensor, table: Tensor, down: Tensor, across: Tensor) -> Tensor:
    return biased_attention(q, k, v, table, down, across)[0]


def _results(q: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    return q.new_empty(q.shape), q.new_empty(batch, heads, queries)


@operator(_results)
def biased_attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, down: Tensor, across: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the attention's output, and log2 of each softmax's denominator."""
    inputs = _arguments(q, k, v, table, down, across)
    call("attention", *inputs, *(results := _results(q)))
    return results


@operator(lambda *inputs: tuple(x.new_empty(x.shape) for x in inputs[:4]))
def biased_attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    down: Tensor,
    across: Tensor,
    out: Tensor,
    totals: Tensor,
    gradient: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs = _arguments(q, k, v, table, down, across)
    batch, queries, heads, width = q.shape
    require_shapes(
        "attention",
        out=(out, q.shape),
        totals=(totals, (batch, heads, queries)),
        gradient=(gradient, q.shape),
    )
    # Split each head's queries into the fewest shares that give every thread the same work.
    threads = torch.get_num_threads()
    shares = min(threads // math.gcd(threads, batch * heads), math.ceil(queries / _LEAST_SHARE))
    padded = width + -width % _WIDEST_VECTOR
    d_q = q.new_empty(q.shape)
    d_table = q.new_empty(batch, *table.shape)
    d_k, d_v = q.new_zeros(2, shares, batch, heads, k.shape[1], padded)
    saved = out.contiguous(), totals.contiguous(), gradient.contiguous()
    call("attention_backward", *inputs, *saved, d_q, d_k, d_v, d_table, shares, padded)
    d_k, d_v = (x.sum(0)[..., :width].transpose(1, 2).contiguous() for x in (d_k, d_v))
    return d_q, d_k, d_v, d_table[0] if batch == 1 else d_table.sum(0)


def _arguments(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, down: Tensor, across: Tensor
) -> tuple[Any, ...]:
    (batch, queries, heads, width), (rows, row_rank), (columns, column_rank) = (
        x.shape for x in (q, down, across)
    )
    key_shape = batch, rows * columns, heads, width
    table_shape = heads, queries, row_rank * column_rank
    require_shapes("attention", k=(k, key_shape), v=(v, key_shape), table=(table, table_shape))
    arrays = (x.contiguous() for x in (q, k.transpose(1, 2), v.transpose(1, 2), table))
    return *arrays, *q.shape, down.contiguous(), *down.shape, across.contiguous(), *across.shape


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


@once_differentiable
def _backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *biased_attention_backward(*ctx.saved_tensors, gradient), None, None


biased_attention.register_autograd(_backward, _keep)
