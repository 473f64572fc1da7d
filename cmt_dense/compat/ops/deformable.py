"""Deformable convolution, in both versions, and deformable attention."""

from typing import Any, NamedTuple, Self

import torch
import torchvision
from torch import Tensor

from cmt_dense.compat.ops.gradients import fill_gradients, precise


class _Geometry(NamedTuple):
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int
    offset_groups: int

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        """Reads mmcv's keywords, which the two versions spell differently."""
        if "dH" in settings:
            pairs = [(settings[f"{x}H"], settings[f"{x}W"]) for x in ("d", "pad", "dilation")]
        else:
            names = ("stride", "pad", "dilation")
            pairs = [(settings[f"{x}_h"], settings[f"{x}_w"]) for x in names]
        return cls(pairs[0], pairs[1], pairs[2], settings["group"], settings["deformable_group"])


def convolution_forward(
    x: Tensor, weight: Tensor, offsets: Tensor, output: Tensor, *_: Tensor, **settings: Any
) -> None:
    _convolve(output, x, weight, offsets, None, None, _Geometry.of(settings))


def convolution_backward_input(
    x: Tensor,
    offsets: Tensor,
    grad_output: Tensor,
    grad_x: Tensor,
    grad_offsets: Tensor,
    weight: Tensor,
    *_: Tensor,
    **settings: Any,
) -> None:
    grads = _gradients(grad_output, x, weight, offsets, None, _Geometry.of(settings))
    grad_x.copy_(grads[0])
    grad_offsets.copy_(grads[2])


def convolution_backward_weight(
    x: Tensor,
    offsets: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    *_: Tensor,
    scale: float,
    **settings: Any,
) -> None:
    # The weights' own values do not enter their gradient, so any tensor of their shape serves.
    grads = _gradients(grad_output, x, grad_weight, offsets, None, _Geometry.of(settings))
    grad_weight.add_(scale * grads[1])


def modulated_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offsets: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    with_bias: bool,
    **settings: Any,
) -> None:
    offsets, mask = (_as_read(each, output) for each in (offsets, mask))
    _convolve(output, x, weight, offsets, mask, bias if with_bias else None, _Geometry.of(settings))


def modulated_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offsets: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_x: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offsets: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    with_bias: bool,
    **settings: Any,
) -> None:
    offsets, mask = (_as_read(each, grad_output) for each in (offsets, mask))
    grads = _gradients(grad_output, x, weight, offsets, mask, _Geometry.of(settings))
    grad_x.copy_(grads[0])
    grad_weight.copy_(grads[1])
    for target, grad in ((grad_offsets, grads[2]), (grad_mask, grads[3])):
        whole = target.new_zeros(target.shape)
        _as_read(whole, grad_output).copy_(grad)
        target.copy_(whole)
    if with_bias:
        grad_bias.copy_(grads[4])


def _as_read(values: Tensor, output: Tensor) -> Tensor:
    """Returns each image's first values, in the shape of the output's grid.

    DyHead passes the offsets of a finer level. mmcv's kernel reads them in this way, and DyHead's
    published weights were trained so.
    """
    shape = (values.shape[1], *output.shape[2:])
    return values.flatten(1)[:, : shape[0] * shape[1] * shape[2]].unflatten(1, shape)


def _convolve(
    output: Tensor,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    geometry: _Geometry,
) -> None:
    bias, mask = (None if each is None else precise(each) for each in (bias, mask))
    inputs = map(precise, (x, offsets, weight))
    output.copy_(torchvision.ops.deform_conv2d(*inputs, bias, *geometry[:3], mask))


def _gradients(
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    geometry: _Geometry,
) -> tuple[Tensor, ...]:
    """Returns the gradients of x, the weight, the offsets, the mask and a bias."""
    unused = x.new_zeros(len(x), 1)
    tensors = grad_output, x, weight, offsets, unused if mask is None else mask
    # The public route to this kernel is autograd, which would repeat the forward pass.
    return torch.ops.torchvision._deform_conv2d_backward(
        *map(precise, (*tensors, x.new_zeros(len(weight)))),
        *geometry.stride,
        *geometry.padding,
        *geometry.dilation,
        geometry.groups,
        geometry.offset_groups,
        mask is not None,
    )


def attention_forward(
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


def attention_backward(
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
    def attend(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return attention_forward(value, shapes, level_starts, locations, weights, im2col_step)

    targets = grad_value, grad_locations, grad_weights
    fill_gradients(attend, (value, locations, weights), grad_output, targets)
