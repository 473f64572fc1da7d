"""The operators behind `mmcv._ext`, from torchvision and plain PyTorch.

They keep the compiled extension's signatures: most write into tensors that mmcv allocates.
Can go when mmcv has wheels for current PyTorch releases.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from cmt_dense.errors import MissingOperatorError

_NAIVE, _LINEAR, _GAUSSIAN = range(3)

_AVERAGE = 1


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """Returns the indices of the kept boxes, best first."""
    corners = _corners(boxes, offset)
    return torchvision.ops.nms(corners, scores.to(corners.dtype), iou_threshold)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Returns the kept boxes' indices, best first. `dets` gets the boxes and lowered scores."""
    # The loop is sequential and its arrays small, which NumPy does several times faster.
    corners = _corners(boxes, offset).detach().numpy()
    areas = np.prod(corners[:, 2:] - corners[:, :2], axis=1)
    live = np.arange(len(corners))
    live_scores = scores.detach().float().numpy().copy()
    kept = []
    kept_scores = []
    while live.size:
        position = live_scores.argmax()
        best = live[position]
        kept.append(best)
        kept_scores.append(live_scores[position])

        top_left = np.maximum(corners[best, :2], corners[live, :2])
        bottom_right = np.minimum(corners[best, 2:], corners[live, 2:])
        overlap = np.prod((bottom_right - top_left).clip(min=0), axis=1)
        union = areas[best] + areas[live] - overlap
        iou = np.divide(overlap, union, out=np.zeros_like(overlap), where=union > 0)
        if method == _GAUSSIAN:
            live_scores *= np.exp(-(iou**2) / sigma)
        else:
            live_scores *= np.where(iou < iou_threshold, 1, 1 - iou if method == _LINEAR else 0)

        stays = live_scores >= min_score
        stays[position] = False
        live = live[stays]
        live_scores = live_scores[stays]

    indices = torch.tensor(kept, dtype=torch.long)
    dets[: len(kept), :4] = boxes[indices]
    dets[: len(kept), 4] = torch.tensor(kept_scores)
    return indices


def _corners(boxes: Tensor, offset: int) -> Tensor:
    """Returns the boxes in at least float32. An `offset` of 1 counts the far edges as inside."""
    corners = boxes.to(torch.promote_types(boxes.dtype, torch.float32))
    return corners + corners.new_tensor([0, 0, offset, offset]) if offset else corners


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


def focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """Writes the sigmoid focal loss into `output`. mmdet takes it from mmcv on CUDA only.

    `logits` is [samples, classes]. `labels` holds class indices, with `classes` for background.
    """
    margin, _, balance = _focal_terms(logits, labels, weight, alpha)
    output.copy_(-balance * torch.sigmoid(-margin) ** gamma * F.logsigmoid(margin))


def focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    margin, sign, balance = _focal_terms(logits, labels, weight, alpha)
    miss = torch.sigmoid(-margin)
    slope = miss**gamma * (gamma * torch.sigmoid(margin) * F.logsigmoid(margin) - miss)
    grad_input.copy_(sign * balance * slope)


def _focal_terms(
    logits: Tensor, labels: Tensor, weight: Tensor, alpha: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the logits signed towards the right answer, those signs, and each one's weight."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    positive = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    sign = torch.where(positive, 1.0, -1.0)
    balance = torch.full_like(logits, 1 - alpha).masked_fill_(positive, alpha)
    if weight.numel():
        # Background has no entry in `weight`, and counts once.
        balance *= F.pad(weight, (0, 1), value=1)[labels, None]
    return sign * logits, sign, balance


def deformable_attention_forward(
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


def deformable_attention_backward(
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
        output = deformable_attention_forward(
            value, shapes, level_starts, locations, weights, im2col_step
        )
    grads = torch.autograd.grad(output, (value, locations, weights), grad_output)
    for target, grad in zip((grad_value, grad_locations, grad_weights), grads, strict=True):
        target.copy_(grad)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "nms": nms,
    "softnms": soft_nms,
    "roi_align_forward": roi_align_forward,
    "roi_align_backward": roi_align_backward,
    "sigmoid_focal_loss_forward": focal_loss_forward,
    "sigmoid_focal_loss_backward": focal_loss_backward,
    "ms_deform_attn_forward": deformable_attention_forward,
    "ms_deform_attn_backward": deformable_attention_backward,
}


def find_operator(name: str) -> Callable[..., Any]:
    """Returns the named operator, or a stand-in that raises when it is called.

    mmcv looks up every operator as it is imported, so a missing one must not fail here.
    """

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise MissingOperatorError(name)

    return _OPERATORS.get(name, missing)
