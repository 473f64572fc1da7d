"""RoIAlign with average pooling, on torchvision's kernels."""

import torch
import torchvision
from torch import Tensor

from cmt_dense.compat.ops.missing import MissingOperatorError

_AVERAGE = 1


def forward(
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


def backward(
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
