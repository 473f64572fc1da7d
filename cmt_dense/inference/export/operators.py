"""Traces a module to ONNX, with the operators that PyTorch would not choose by itself.

This is PyTorch's tracing exporter, which is deprecated, so the `export` extra bounds PyTorch's
version. The newer one takes over ten times as long on CMT, and needs a proof for every size that
depends on the image's contents.
"""

import warnings
from io import BytesIO
from typing import Any
from unittest.mock import patch

import onnx
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

from cmt_dense.inference.export.masks import with_pasting_loop
from cmt_dense.tasks.base import Axes

_OPSET = 20
_FIXED_OPSET = 17  # the first with LayerNorm; it suits older runtimes
_ATTENTION = "aten::scaled_dot_product_attention"


def trace(
    module: nn.Module,
    example: Tensor,
    inputs: Axes,
    outputs: Axes,
    is_standard: bool = False,
    is_fixed: bool = False,
) -> onnx.ModelProto:
    """Traces a module to ONNX.

    `is_standard` keeps to ONNX's own operators. `is_fixed` says that only the batch may vary.
    """
    ours: dict[str, Any] = {_ATTENTION: _standard_attention if is_standard else _fused_attention}
    ours |= {"aten::size": _known_size} if is_fixed else {}
    opset = _FIXED_OPSET if is_fixed else _OPSET
    for name, symbolic in ours.items():
        torch.onnx.register_custom_op_symbolic(name, symbolic, opset)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.no_grad(),
            patch.object(F, "adaptive_avg_pool2d", _adaptive_average),
            patch("mmseg.models.utils.Upsample.forward", _upsample),
            patch.object(torch._C, "_jit_onnx_log"),  # on a failure, it prints the whole graph
        ):
            file: Any = BytesIO()
            torch.onnx.export(
                module.eval(),
                (example,),
                file,
                dynamo=False,
                opset_version=opset,
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_axes={**inputs, **outputs},
            )
    finally:
        for name in ours:
            torch.onnx.unregister_custom_op_symbolic(name, opset)
    return with_pasting_loop(onnx.load_from_string(file.getvalue()), opset)


def _adaptive_average(x: Tensor, size: Any) -> Tensor:
    """Pools a map of any size to a fixed grid, as PSPNet does. ONNX has no such operator."""
    rows, columns = _pair(size)
    if (rows, columns) == (1, 1):
        return torch._C._nn.adaptive_avg_pool2d(x, size)

    def averager(old: Any, new: int) -> Tensor:
        cells, places = torch.arange(new)[:, None], torch.arange(old)
        is_inside = ((places + 1) * new > cells * old) & (places * new < (cells + 1) * old)
        return is_inside.float() / is_inside.float().sum(dim=1, keepdim=True)

    return averager(x.shape[2], rows) @ x @ averager(x.shape[3], columns).transpose(0, 1)


def _upsample(layer: Any, x: Tensor) -> Tensor:
    """Does what mmseg's `Upsample` does, which would turn the traced size into a constant."""
    factor = None if layer.size else layer.scale_factor
    return F.interpolate(x, layer.size, factor, layer.mode, layer.align_corners)


def _known_size(g: Any, x: Any, axis: Any = None) -> Any:
    """Emits a traced size as a constant, on any axis but the first, to save a run-time lookup."""
    if axis is None:
        return g.op("Shape", x)
    traced = g.original_node.inputsAt(0).type().varyingSizes()
    number = int(axis.node().t("value"))
    if not traced or number % len(traced) == 0 or traced[number] is None:
        return g.op("Gather", g.op("Shape", x), axis)
    return g.op("Constant", value_t=torch.tensor(traced[number]))


def _standard_attention(g: Any, q: Any, k: Any, v: Any, mask: Any, *options: Any) -> Any:
    """Emits attention as MatMul, Softmax, MatMul, a pattern that runtimes recognise.

    The scale is applied to the keys, since there are few of them.
    """
    if not mask.node().mustBeNone():
        raise NotImplementedError("attention with a mask")
    if (given := options[2].node()).mustBeNone():
        last = g.op("Gather", g.op("Shape", q), g.op("Constant", value_t=torch.tensor(3)))
        width = g.op("Cast", last, to_i=onnx.TensorProto.FLOAT)
        scale = g.op("Reciprocal", g.op("Sqrt", width))
    else:
        scale = g.op("Constant", value_t=given.t("value").float())
    scores = g.op("MatMul", q, g.op("Transpose", g.op("Mul", k, scale), perm_i=[0, 1, 3, 2]))
    return g.op("MatMul", g.op("Softmax", scores, axis_i=-1), v)


def _fused_attention(g: Any, q: Any, k: Any, v: Any, mask: Any, *options: Any) -> Any:
    """Emits ONNX Runtime's own attention operator, which never holds all the scores at once.

    The heads are folded into the batch.
    """
    if not mask.node().mustBeNone():
        raise NotImplementedError("attention with a mask")

    def constant(*values: int) -> Any:
        return g.op("Constant", value_t=torch.tensor(values))

    def lengths(x: Any, start: int, end: int) -> Any:
        # The exporter's shape inference crashes on Shape's own start and end.
        return g.op("Slice", g.op("Shape", x), constant(start), constant(end))

    def reshaped(x: Any, *parts: Any) -> Any:
        return g.op("Reshape", x, g.op("Concat", *parts, axis_i=0))

    scale = options[2].node()
    settings = {} if scale.mustBeNone() else {"scale_f": float(scale.t("value"))}
    inputs = (reshaped(x, constant(-1), lengths(x, 2, 4)) for x in (q, k, v))
    attended = g.op("com.microsoft::MultiHeadAttention", *inputs, num_heads_i=1, **settings)
    attended.setType(q.type().with_sizes([None] * 3))
    return reshaped(attended, lengths(q, 0, 3), lengths(v, 3, 4))


class Suppress(torch.autograd.Function):
    """Applies NMS, and returns the indices of up to `most` boxes that score above `least`."""

    @staticmethod
    def forward(
        _: Any, boxes: Tensor, scores: Tensor, most: Tensor, iou: float, least: float
    ) -> Tensor:
        kept = torchvision.ops.nms(boxes, scores, iou)[: int(most)]
        return kept[scores[kept] > least]

    @staticmethod
    def symbolic(g: Any, boxes: Any, scores: Any, most: Any, iou: float, least: float) -> Any:
        def constant(value: Any) -> Any:
            return g.op("Constant", value_t=torch.tensor(value))

        boxes = g.op("Unsqueeze", boxes, constant([0]))
        scores = g.op("Unsqueeze", scores, constant([0, 1]))
        limits = (constant([float(value)]) for value in (iou, least))
        rows = g.op("NonMaxSuppression", boxes, scores, most, *limits)
        return g.op("Gather", rows, constant(2), axis_i=1)


class AlignRegions(torch.autograd.Function):
    """Applies mmcv's RoIAlign, with the settings in `layer`, to one image's feature map."""

    @staticmethod
    def forward(_: Any, level: Tensor, boxes: Tensor, images: Tensor, *layer: Any) -> Tensor:
        rows, columns, *options = layer
        return torchvision.ops.roi_align(level, F.pad(boxes, (1, 0)), (rows, columns), *options)

    @staticmethod
    def symbolic(g: Any, level: Any, boxes: Any, images: Any, *layer: Any) -> Any:
        rows, columns, scale, samples, is_aligned = layer
        return g.op(
            "RoiAlign",
            level,
            boxes,
            images,
            output_height_i=rows,
            output_width_i=columns,
            spatial_scale_f=scale,
            sampling_ratio_i=samples,
            coordinate_transformation_mode_s="half_pixel" if is_aligned else "output_half_pixel",
        )


class Resample(torch.autograd.Function):
    """Resizes [1, C, H, W] to `shape`, as OpenCV does or, with antialiasing, as Pillow does."""

    @staticmethod
    def forward(_: Any, pixels: Tensor, shape: Tensor, mode: str, as_pillow: bool) -> Tensor:
        return F.interpolate(pixels, shape[2:].tolist(), mode=mode, antialias=as_pillow)

    @staticmethod
    def symbolic(g: Any, pixels: Any, shape: Any, mode: str, as_pillow: bool) -> Any:
        nothing = g.op("Constant", value_t=torch.zeros(0))
        pillow = {"antialias_i": 1, "exclude_outside_i": 1, "cubic_coeff_a_f": -0.5}
        options = {"mode_s": mode.removeprefix("bi"), **(pillow if as_pillow else {})}
        return g.op("Resize", pixels, nothing, nothing, shape, **options)


def sides(tensor: Tensor) -> Tensor:
    """Returns a map's (height, width) as a tensor, so that a trace does not make them constants."""
    return torch._shape_as_tensor(tensor)[2:]
