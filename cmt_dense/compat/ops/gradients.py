"""Backward passes for the operators that are written in plain PyTorch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def fill_gradients(
    forward: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad_output: Tensor,
    targets: Sequence[Tensor],
) -> None:
    """Runs `forward` again, and writes the gradient of each input into its target."""
    leaves = [precise(each.detach()).requires_grad_() for each in inputs]
    with torch.enable_grad():
        output = forward(*leaves)
    if not output.requires_grad:  # it is empty, and mmcv's targets start as zeros
        return
    grads = torch.autograd.grad(output, leaves, grad_output.to(output), materialize_grads=True)
    for target, grad in zip(targets, grads, strict=True):
        target.copy_(grad)
