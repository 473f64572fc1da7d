"""Computes softmax(q·k / √d + bias)·v in memory that is linear in the number of pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cmt_dense.kernels import attention
from cmt_dense.kernels.calling import takes, widened
from cmt_dense.models.backbone.position_bias import BiasFactors
from cmt_dense.models.layers import is_eager_cpu_inference

_WIDTH_MULTIPLE = 8  # what the fused CUDA kernels need
_QUERIES_PER_THREAD = 512  # so that a thread's share of the bias stays in its cache
_MOST_SHARED_ELEMENTS = 2**25  # 128 MiB in float32
_LEAST_SHARING_BLOCKS = 8  # with fewer, allocating the matrix costs more than sharing it saves


def shared_by_blocks(bias: BiasFactors, blocks: int, x: Tensor) -> BiasFactors:
    """Returns `bias`, with its full matrix built once for a stage's blocks where that is faster.

    That is in inference on a CPU, for a deep stage whose matrix is small enough to keep.
    """
    if blocks < _LEAST_SHARING_BLOCKS or bias.is_zero or not is_eager_cpu_inference(x, bias.query):
        return bias
    if takes(x):  # the native kernel computes the bias faster than it could read a stored one
        return bias
    heads, queries, _ = bias.query.shape
    if heads * queries * len(bias.key) > _MOST_SHARED_ELEMENTS:
        return bias
    return bias._replace(whole=bias.query @ bias.key.T)


def biased_attention(q: Tensor, k: Tensor, v: Tensor, bias: BiasFactors) -> Tensor:
    """Runs attention by the best path for the device and mode.

    q and the result are [B, heads, queries, d]. k and v are [B, heads, keys, d].
    """
    if takes(q, k, v, table := widened(bias.query, q)):
        axes = (x.float() for x in bias.key_axes or (bias.key.new_ones(1, 1), bias.key))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return attention.native(q, k, v, table, *axes).transpose(1, 2)
    if bias.is_zero:
        return F.scaled_dot_product_attention(q, k, v)
    if not is_eager_cpu_inference(q, k, v, bias.query):
        return attend_folded(q, k, v, bias)
    if bias.whole is None:
        return attend_in_chunks(q, k, v, bias)
    return F.scaled_dot_product_attention(q, k, v, bias.whole[None].to(q.dtype))


def attend_folded(q: Tensor, k: Tensor, v: Tensor, bias: BiasFactors) -> Tensor:
    """Appends the bias's factors to q and k, so that one fused kernel with no mask does it all.

    The kernel's backward pass then gives the table's gradient too, in linear memory.
    """
    batch, heads, _, width = q.shape
    scale = int(width) ** -0.5
    # Each key's factors sum to 1, and softmax ignores a constant, so one column is redundant.
    query_factor = (bias.query[..., 1:] - bias.query[..., :1]).to(q.dtype)
    key_factor = (bias.key[:, 1:] / scale).to(k.dtype)
    if not torch.jit.is_tracing():  # PyTorch's kernels want one width for all three; ONNX's do not
        spare = -(width + key_factor.shape[1]) % _WIDTH_MULTIPLE
        query_factor = F.pad(query_factor, (0, spare))
        key_factor = F.pad(key_factor, (0, spare))
        v = F.pad(v, (0, key_factor.shape[1]))
    q = torch.cat([q, query_factor.expand(batch, -1, -1, -1)], dim=-1)
    k = torch.cat([k, key_factor.expand(batch, heads, -1, -1)], dim=-1)
    attended = F.scaled_dot_product_attention(q, k, v, scale=scale)
    return attended if torch.jit.is_tracing() else attended[..., :width]


def attend_in_chunks(q: Tensor, k: Tensor, v: Tensor, bias: BiasFactors) -> Tensor:
    """Builds the bias for one head and one chunk of queries at a time, and passes it as a mask.

    On a CPU this avoids the extra channels of `attend_folded`, but it has no fused backward pass.
    """
    batch, heads, queries, width = q.shape
    spread = None
    key_factor = bias.key.T
    if bias.key_axes is not None:  # resizing one axis at a time takes a third of the arithmetic
        down, across = bias.key_axes
        spread = torch.kron(down, torch.eye(across.shape[1], dtype=down.dtype)).T.to(q.dtype)
        key_factor = across.T
    key_factor = key_factor.to(q.dtype).contiguous()
    step = min(queries, _QUERIES_PER_THREAD * torch.get_num_threads())
    # One buffer is reused, because allocating new pages costs as much as the product.
    scratch = q.new_empty(step, k.shape[2])
    output = q.new_empty(batch, queries, heads, width).transpose(1, 2)
    for head in range(heads):
        keys = k[:, head, None].contiguous()
        values = v[:, head, None].contiguous()
        for start in range(0, queries, step):
            run = slice(start, start + step)
            rows = bias.query[head, run].to(q.dtype)
            mask = scratch[: len(rows)]
            if spread is not None:
                rows = (rows @ spread).view(-1, len(key_factor))
            torch.mm(rows, key_factor, out=mask.view(len(rows), -1))
            output[:, head, None, run] = F.scaled_dot_product_attention(
                q[:, head, None, run], keys, values, mask
            )
    return output
