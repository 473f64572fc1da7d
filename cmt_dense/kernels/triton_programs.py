"""The Triton programs for biased attention and its gradients.

The bias is a second product, of each query's row of `table` with each key's row of `factor`, and
the scores are kept in base 2. q, k, v and their gradients are [batch, rows, heads, WIDTH].
"""

import triton
import triton.language as tl
from triton.language import tensor

LOG2_E = tl.constexpr(1.4426950408889634)
# Otherwise Triton compiles again for sizes that are 1, or multiples of 16.
program = triton.jit(do_not_specialize=["queries", "keys", "heads"])


@triton.jit
def _read(
    start: tensor,
    rows: tensor,
    count: tensor,
    stride: tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tensor:
    columns = tl.arange(0, PADDED)
    inside = (rows[:, None] < count) & (columns[None, :] < WIDTH)
    return tl.load(start + rows[:, None] * stride + columns[None, :], inside, 0.0)


@triton.jit
def _write(
    start: tensor,
    tile: tensor,
    rows: tensor,
    count: tensor,
    stride: tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = (rows[:, None] < count) & (columns[None, :] < WIDTH)
    places = start + rows[:, None] * stride + columns[None, :]
    tl.store(places, tile.to(start.dtype.element_ty), inside)


@triton.jit
def _origin(part: tensor, heads: tensor, count: tensor, WIDTH: tl.constexpr) -> tensor:
    """Returns the offset of one head of one image. A `part` is image · heads + head."""
    return (part // heads * count * heads + part % heads) * WIDTH


@triton.jit
def _times(a: tensor, b: tensor) -> tensor:
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def _scores(
    q: tensor, k: tensor, table: tensor, factor: tensor, scale: tensor, is_key: tensor
) -> tensor:
    scores = _times(q, tl.trans(k)) * scale + _times(table, tl.trans(factor))
    return tl.where(is_key[None, :], scores * LOG2_E, float("-inf"))


@triton.jit
def _through_softmax(
    scores: tensor, v: tensor, d_out: tensor, total: tensor, mean: tensor
) -> tuple[tensor, tensor]:
    """Returns the recomputed attention weights, and the gradient of the scores."""
    weights = tl.exp2(scores - total[:, None])
    return weights, weights * (_times(d_out, tl.trans(v)) - mean[:, None])


@program
def attend(
    q_all: tensor, k_all: tensor, v_all: tensor, tables: tensor, factors: tensor, out_all: tensor,
    totals: tensor,
    queries: tensor, keys: tensor, heads: tensor, scale: tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, RANK: tl.constexpr, PADDED_RANK: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Attends for one tile of queries. `totals` gets log2 of each softmax's denominator."""
    part = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    ours = _origin(part, heads, queries, WIDTH)
    theirs = _origin(part, heads, keys, WIDTH)
    stride = heads * WIDTH
    q = _read(q_all + ours, rows, queries, stride, WIDTH, PADDED)
    table = _read(tables + part % heads * queries * RANK, rows, queries, RANK, RANK, PADDED_RANK)
    highest = tl.full([QUERIES], -3e38, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    sums = tl.zeros([QUERIES, PADDED], tl.float32)
    for first in range(0, keys, KEYS):
        some = first + tl.arange(0, KEYS)
        k = _read(k_all + theirs, some, keys, stride, WIDTH, PADDED)
        v = _read(v_all + theirs, some, keys, stride, WIDTH, PADDED)
        factor = _read(factors, some, keys, RANK, RANK, PADDED_RANK)
        scores = _scores(q, k, table, factor, scale, some < keys)
        higher = tl.maximum(highest, tl.max(scores, 1))
        kept = tl.exp2(highest - higher)
        weights = tl.exp2(scores - higher[:, None])
        total = total * kept + tl.sum(weights, 1)
        sums = sums * kept[:, None] + _times(weights, v)
        highest = higher
    _write(out_all + ours, sums / total[:, None], rows, queries, stride, WIDTH, PADDED)
    tl.store(totals + part * queries + rows, highest + tl.log2(total), rows < queries)


@program
def by_queries(
    q_all: tensor, k_all: tensor, v_all: tensor, tables: tensor, factors: tensor,
    d_out_all: tensor, totals: tensor, means: tensor, d_q_all: tensor, d_tables: tensor,
    queries: tensor, keys: tensor, heads: tensor, scale: tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, RANK: tl.constexpr, PADDED_RANK: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradients of one tile of q, and of its table rows (separately for each image)."""
    part = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    ours = _origin(part, heads, queries, WIDTH)
    theirs = _origin(part, heads, keys, WIDTH)
    stride = heads * WIDTH
    q = _read(q_all + ours, rows, queries, stride, WIDTH, PADDED)
    d_out = _read(d_out_all + ours, rows, queries, stride, WIDTH, PADDED)
    table = _read(tables + part % heads * queries * RANK, rows, queries, RANK, RANK, PADDED_RANK)
    total = tl.load(totals + part * queries + rows, rows < queries, 0.0)
    mean = tl.load(means + part * queries + rows, rows < queries, 0.0)
    d_q = tl.zeros([QUERIES, PADDED], tl.float32)
    d_table = tl.zeros([QUERIES, PADDED_RANK], tl.float32)
    for first in range(0, keys, KEYS):
        some = first + tl.arange(0, KEYS)
        k = _read(k_all + theirs, some, keys, stride, WIDTH, PADDED)
        v = _read(v_all + theirs, some, keys, stride, WIDTH, PADDED)
        factor = _read(factors, some, keys, RANK, RANK, PADDED_RANK)
        scores = _scores(q, k, table, factor, scale, some < keys)
        _, d_scores = _through_softmax(scores, v, d_out, total, mean)
        d_q += _times(d_scores, k)
        d_table += _times(d_scores, factor)
    _write(d_q_all + ours, d_q * scale, rows, queries, stride, WIDTH, PADDED)
    _write(d_tables + part * queries * RANK, d_table, rows, queries, RANK, RANK, PADDED_RANK)


@program
def by_keys(
    q_all: tensor, k_all: tensor, v_all: tensor, tables: tensor, factors: tensor,
    d_out_all: tensor, totals: tensor, means: tensor, d_k_all: tensor, d_v_all: tensor,
    queries: tensor, keys: tensor, heads: tensor, scale: tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, RANK: tl.constexpr, PADDED_RANK: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradients of a tile of k and v for one share of queries. The caller sums them."""
    part = tl.program_id(1).to(tl.int64)
    some = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    ours = _origin(part, heads, queries, WIDTH)
    theirs = _origin(part, heads, keys, WIDTH)
    stride = heads * WIDTH
    share = tl.program_id(2)
    k = _read(k_all + theirs, some, keys, stride, WIDTH, PADDED)
    v = _read(v_all + theirs, some, keys, stride, WIDTH, PADDED)
    factor = _read(factors, some, keys, RANK, RANK, PADDED_RANK)
    head_table = tables + part % heads * queries * RANK
    d_k = tl.zeros([KEYS, PADDED], tl.float32)
    d_v = tl.zeros([KEYS, PADDED], tl.float32)
    for first in range(share * QUERIES, queries, tl.num_programs(2) * QUERIES):
        rows = first + tl.arange(0, QUERIES)
        q = _read(q_all + ours, rows, queries, stride, WIDTH, PADDED)
        d_out = _read(d_out_all + ours, rows, queries, stride, WIDTH, PADDED)
        table = _read(head_table, rows, queries, RANK, RANK, PADDED_RANK)
        total = tl.load(totals + part * queries + rows, rows < queries, 0.0)
        mean = tl.load(means + part * queries + rows, rows < queries, 0.0)
        scores = _scores(q, k, table, factor, scale, some < keys)
        weights, d_scores = _through_softmax(scores, v, d_out, total, mean)
        d_k += _times(tl.trans(d_scores), q)
        d_v += _times(tl.trans(weights), d_out)
    to = _origin(share * tl.num_programs(1) + part, heads, keys, WIDTH)
    _write(d_k_all + to, d_k * scale, some, keys, stride, WIDTH, PADDED)
    _write(d_v_all + to, d_v, some, keys, stride, WIDTH, PADDED)
