"""A linear layer, x·weightᵀ + bias, over the last axis of x."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from cmt_dense.kernels.calling import call, operator, require_shapes

plain = F.linear


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns a @ b + bias. Either matrix may be a transposed view, which is not copied."""
    return _product_into(a.new_empty(len(a), b.shape[1]), a, b, bias)


def _product_into(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    (rows, depth) = a.shape
    columns = b.shape[1]
    require_shapes("linear", a=(a, a.shape), b=(b, (depth, columns)), bias=(bias, (columns,)))
    bias = bias if bias is None else bias.contiguous()
    call("matmul", *_matrix(a), *_matrix(b), rows, depth, columns, bias, out)
    return out


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # The result is no view, since autograd would forbid changing one in place.
    return _product_into(x.new_empty(*x.shape[:-1], len(weight)), as_rows(x), weight.T, bias)


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _matrix(x: Tensor) -> tuple[Tensor, int, bool]:
    is_transposed = not x.is_contiguous() and x.T.is_contiguous()
    stored = x.T if is_transposed else x.contiguous()
    return stored, stored.shape[1], is_transposed


@operator(lambda x, weight, _: x.new_empty(*x.shape[:-1], weight.shape[0]))
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return affine(x, weight, bias)


@operator(lambda a, b: a.new_empty(a.shape[0], b.shape[1]))
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return product(a, b)


@once_differentiable
def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight) = ctx.saved_tensors
    rows = as_rows(gradient).contiguous()
    of_x, of_weight, of_bias = ctx.needs_input_grad
    return (
        matmul(rows, weight).view(x.shape) if of_x else None,
        matmul(rows.T, as_rows(x)) if of_weight else None,
        rows.sum(0) if of_bias else None,
    )


native = linear
linear.register_autograd(_backward, lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2]))
