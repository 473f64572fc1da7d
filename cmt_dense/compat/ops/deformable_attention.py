"""Multi-scale deformable attention, which mmcv calls on CUDA only, from its own CPU form."""

import torch
from torch import Tensor


def forward(
    value: Tensor,
    shapes: Tensor,
    level_starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    im2col_step: int,
) -> Tensor:
    # mmcv.ops is still being imported when it looks this operator up.
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

    dtype = torch.promote_types(value.dtype, torch.float32)
    return multi_scale_deformable_attn_pytorch(
        value.to(dtype), shapes, locations.to(dtype), weights.to(dtype)
    ).to(value.dtype)


def backward(
    value: Tensor,
    shapes: Tensor,
    level_starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_locations: Tensor,
    grad_weights: Tensor,
    im2col_step: int,
) -> None:
    value, locations, weights = (t.detach().requires_grad_() for t in (value, locations, weights))
    with torch.enable_grad():
        output = forward(value, shapes, level_starts, locations, weights, im2col_step)
    grads = torch.autograd.grad(output, (value, locations, weights), grad_output)
    for target, grad in zip((grad_value, grad_locations, grad_weights), grads, strict=True):
        target.copy_(grad)
