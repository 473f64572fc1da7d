"""A linear layer, x·weightᵀ + bias, over the last axis of x."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from cmt_dense.kernels.calling import call, has_fast_bfloat16, operator, require_shapes

plain = F.linear


def native(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(x, weight, bias, is_rounded())


def is_rounded() -> bool:
    """Whether products are to be taken in bfloat16: autocast asks for it, and it is faster."""
    is_on = torch.is_autocast_enabled("cpu")
    return is_on and torch.get_autocast_dtype("cpu") == torch.bfloat16 and has_fast_bfloat16()


def as_factor(x: Tensor, rounded: bool) -> Tensor:
    """Returns x as a matrix with a row for each token, in bfloat16 if `rounded`."""
    rows = x.reshape(-1, x.shape[-1])
    return rows.bfloat16() if rounded else rows.contiguous()


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns a @ b + bias in float32. Either matrix may be a transposed view."""
    return _product_into(a.new_empty(len(a), b.shape[1], dtype=torch.float32), a, b, bias)


def _product_into(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    (rows, depth) = a.shape
    columns = b.shape[1]
    require_shapes("linear", a=(a, a.shape), b=(b, (depth, columns)), bias=(bias, (columns,)))
    if a.dtype == b.dtype == torch.bfloat16:  # in which PyTorch's product is at the core's limit
        out.view(rows, columns).copy_(a @ b if bias is None else torch.addmm(bias.to(a), a, b))
        return out
    bias = bias if bias is None else bias.contiguous()
    call("matmul", *_matrix(a), *_matrix(b), rows, depth, columns, bias, out)
    return out


def affine(x: Tensor, weight: Tensor, bias: Tensor | None, rounded: bool) -> Tensor:
    # The result is no view, since autograd would forbid changing one in place.
    out = x.new_empty(*x.shape[:-1], len(weight))
    return _product_into(out, as_factor(x, rounded), as_factor(weight, rounded).T, bias)


def _matrix(x: Tensor) -> tuple[Tensor, int, bool]:
    is_transposed = not x.is_contiguous() and x.T.is_contiguous()
    stored = x.T if is_transposed else x.contiguous()
    return stored, stored.shape[1], is_transposed


@operator(lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]))
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, rounded: bool) -> Tensor:
    return affine(x, weight, bias, rounded)


@operator(lambda a, b: a.new_empty(a.shape[0], b.shape[1], dtype=torch.float32))
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return product(a, b)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.rounded = inputs[3]


@once_differentiable
def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight) = ctx.saved_tensors
    exact = as_factor(gradient, False)
    rows = as_factor(exact, ctx.rounded)
    of_x, of_weight, of_bias, _ = ctx.needs_input_grad
    return (
        matmul(rows, as_factor(weight, ctx.rounded)).view(x.shape) if of_x else None,
        matmul(rows.T, as_factor(x, ctx.rounded)) if of_weight else None,
        exact.sum(0) if of_bias else None,
        None,
    )


linear.register_autograd(_backward, _keep)
