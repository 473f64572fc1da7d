"""Pooling of regions: RoIAlign, and its deformable form."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from cmt_dense.compat.ops.gradients import fill_gradients, precise
from cmt_dense.errors import MissingOperatorError

_AVERAGE = 1


def roi_align_forward(
    features: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode != _AVERAGE:
        raise MissingOperatorError("roi_align_forward with pool_mode='max'")
    dtype = torch.promote_types(features.dtype, torch.float32)
    size = (aligned_height, aligned_width)
    output.copy_(
        torchvision.ops.roi_align(
            features.to(dtype), rois.to(dtype), size, spatial_scale, sampling_ratio, aligned
        )
    )


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    dtype = torch.promote_types(grad_output.dtype, torch.float32)
    # The public route to this kernel is autograd, which would repeat the forward pass.
    grad_input.copy_(
        torch.ops.torchvision._roi_align_backward(
            grad_output.to(dtype),
            rois.to(dtype),
            spatial_scale,
            aligned_height,
            aligned_width,
            *grad_input.shape,
            sampling_ratio,
            aligned,
        )
    )


def deformable_pool_forward(
    features: Tensor, rois: Tensor, offsets: Tensor, output: Tensor, **settings: Any
) -> None:
    output.copy_(_deformable_pool(rois, precise(features), precise(offsets), **settings))


def deformable_pool_backward(
    grad_output: Tensor,
    features: Tensor,
    rois: Tensor,
    offsets: Tensor,
    grad_features: Tensor,
    grad_offsets: Tensor,
    **settings: Any,
) -> None:
    pool = partial(_deformable_pool, rois, **settings)
    fill_gradients(pool, (features, offsets), grad_output, (grad_features, grad_offsets))


def _deformable_pool(
    rois: Tensor,
    features: Tensor,
    offsets: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> Tensor:
    """RoIAlign in which each bin moves by `gamma` times its offset, in units of its region's size.

    `offsets` is [regions, (x, y), rows, columns], or empty.
    """
    rois = rois.to(features.dtype)
    starts = rois[:, 1:3] * spatial_scale - 0.5
    sizes = (rois[:, 3:] * spatial_scale - 0.5) - starts
    bins = sizes / sizes.new_tensor([pooled_width, pooled_height])
    corners = starts[:, None] + bins[:, None] * _cells(pooled_width, pooled_height, rois)
    if offsets.numel():
        corners = corners + gamma * sizes[:, None] * offsets.reshape(len(rois), 2, -1).mT
    samples = torch.full_like(bins, sampling_ratio) if sampling_ratio > 0 else bins.ceil()
    # Regions of one image with equally many samples are pooled together.
    kinds = torch.cat([rois[:, :1], samples], dim=1).long()
    output = features.new_zeros(len(rois), features.shape[1], pooled_height * pooled_width)
    extent = rois.new_tensor(features.shape[:1:-1])
    for kind in kinds[(samples > 0).all(dim=1)].unique(dim=0):
        image, across, down = kind.tolist()
        rows = (kinds == kind).all(dim=1).nonzero()[:, 0]
        within = (_cells(across, down, rois) + 0.5) / kind[1:]
        points = (corners[rows, :, None] + bins[rows, None, None] * within).flatten(0, 1)
        grid = 2 * points / (extent - 1).clamp(min=1) - 1
        values = F.grid_sample(
            features[image, None], grid[None], padding_mode="border", align_corners=True
        )[0]
        is_near = ((points >= -1) & (points <= extent)).all(dim=-1)
        output[rows] = (values * is_near).mean(dim=-1).unflatten(1, (len(rows), -1)).transpose(0, 1)
    return output.unflatten(2, (pooled_height, pooled_width))


def _cells(across: int, down: int, like: Tensor) -> Tensor:
    """Returns the (x, y) of each cell of a grid, row by row."""
    sides = (torch.arange(side, device=like.device) for side in (down, across))
    return torch.cartesian_prod(*sides).flip(1).to(like.dtype)
