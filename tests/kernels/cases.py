"""Inputs for the operators."""

import math

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cmt_dense.kernels import attention, batch_norm, depthwise, irffn, linear
from cmt_dense.kernels.batch_norm import Norm
from cmt_dense.models.backbone.position_bias import _resizer


def leaf(*shape, scale=1.0, mean=0.0):
    return (torch.randn(shape) * scale + mean).requires_grad_()


def attention_inputs(batch, queries, heads, width, grid=(3, 5), native=(2, 3), spread=1.0):
    q, k, v = (
        leaf(batch, n, heads, width, scale=spread) for n in (queries, *[math.prod(grid)] * 2)
    )
    axes = (_resizer(old, new, q) for old, new in zip(native, grid, strict=True))
    return q, k, v, leaf(heads, queries, math.prod(native), scale=2), *axes


def norm_of(channels, is_live):
    fixed = None if is_live else torch.rand(2, channels) + 0.2
    gain = torch.randn(channels).index_fill(0, torch.tensor(0), 0.0)  # as some recipes start it
    return Norm(gain.requires_grad_(), leaf(channels), fixed, 1e-5)


def depthwise_layer(channels):
    return leaf(channels, 1, 3, 3, scale=0.3), leaf(channels)


def irffn_inputs(shape, first_is_live=True, second_is_live=True):
    wide = shape[3]
    first, second = norm_of(wide, first_is_live), norm_of(wide, second_is_live)
    return leaf(*shape, scale=2), first, depthwise_layer(wide), second, (leaf(7, wide), leaf(7))


def results(function, inputs, dtype):
    """The outputs, and then the gradient of each input that has one."""
    inputs = tree_map_only(torch.Tensor, lambda x: x.to(dtype), inputs)
    outputs = tree_leaves(function(*inputs))
    weights = torch.arange(outputs[0].numel()).sin().view(outputs[0].shape)
    leaves = [x for x in tree_leaves(inputs) if getattr(x, "requires_grad", False)]
    return [*outputs, *torch.autograd.grad(outputs[0], leaves, weights.to(dtype))]


CASES = {
    "attention": (attention, lambda: attention_inputs(2, 50, 2, 5, grid=(6, 9))),
    "linear": (linear, lambda: (leaf(2, 5, 4, 19), leaf(21, 19), leaf(21))),
    "depthwise": (depthwise, lambda: (leaf(2, 5, 4, 19), *depthwise_layer(19))),
    "live norm": (batch_norm, lambda: (leaf(2, 5, 4, 19), norm_of(19, True), True)),
    "fixed norm": (batch_norm, lambda: (leaf(2, 5, 4, 19), norm_of(19, False), True)),
    "live irffn": (irffn, lambda: irffn_inputs((2, 5, 4, 19))),
    "fixed irffn": (irffn, lambda: irffn_inputs((2, 5, 4, 19), False, False)),
}
