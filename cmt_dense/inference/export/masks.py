"""Pastes instance masks into an image, as a loop in the ONNX graph.

Pasting them all at once would compute a float for each object and each pixel of the image, which
takes several times as long as the model. A trace cannot record a loop, so this one is ONNX's text.
"""

from typing import Any

import onnx
import onnx.inliner
import onnx.parser
import torch
from torch import Tensor

_DOMAIN = "cmt_dense"

# Spread gives the bilinear weights [pixels, cells] of one axis.
_SPREAD = """
Spread (first, last, start, end, cells) => (weights) {
    zero = Constant <value = float {0}> ()
    half = Constant <value = float {0.5}> ()
    one = Constant <value = float {1}> ()
    tiny = Constant <value = float {1e-6}> ()
    second_axis = Constant <value = int64[1] {1}> ()
    pixels = Range (first, last, one)
    centres = Add (pixels, half)
    offsets = Sub (centres, start)
    length = Sub (end, start)
    some_length = Max (length, tiny)
    shares = Div (offsets, some_length)
    places = Mul (shares, cells)
    column = Unsqueeze (places, second_axis)
    cell_centres = Range (half, cells, one)
    offsets_from_cells = Sub (column, cell_centres)
    distances = Abs (offsets_from_cells)
    nearness = Sub (one, distances)
    weights = Max (nearness, zero)
}
"""
_PASTE = """
Paste <threshold> (chances, boxes, windows, margins, size) => (masks) {
    least = Constant <value_float: float = @threshold> ()
    n0 = Constant <value = int64 {0}> ()
    n1 = Constant <value = int64 {1}> ()
    n2 = Constant <value = int64 {2}> ()
    n3 = Constant <value = int64 {3}> ()
    shape = Shape (chances)
    count = Gather (shape, n0)
    lengths = Cast <to = 1> (shape)
    rows = Gather (lengths, n1)
    columns = Gather (lengths, n2)
    has_objects = Greater (count, n0)
    masks = If (has_objects) <
        then_branch = some () => (bool[?, ?, ?] pasted) {
            pasted = Loop (count, has_objects) <
                body = each (int64 n, bool go) => (bool go_on, bool[?, ?] mask) {
                    go_on = Identity (go)
                    box = Gather (boxes, n)
                    x0 = Gather (box, n0)
                    y0 = Gather (box, n1)
                    x1 = Gather (box, n2)
                    y1 = Gather (box, n3)
                    window = Gather (windows, n)
                    left = Gather (window, n0)
                    top = Gather (window, n1)
                    right = Gather (window, n2)
                    bottom = Gather (window, n3)
                    down = cmt_dense.Spread (top, bottom, y0, y1, rows)
                    across = cmt_dense.Spread (left, right, x0, x1, columns)
                    small = Gather (chances, n)
                    tall = MatMul (down, small)
                    turned = Transpose (across)
                    large = MatMul (tall, turned)
                    inside = GreaterOrEqual (large, least)
                    margin = Gather (margins, n)
                    mask = Pad (inside, margin)
                }
            >
        },
        else_branch = none () => (bool[?, ?, ?] empty) {
            no_objects = Constant <value = int64[1] {0}> ()
            empty_shape = Concat <axis = 0> (no_objects, size)
            empty = ConstantOfShape <value = bool[1] {0}> (empty_shape)
        }
    >
}
"""


def pasted(chances: Tensor, boxes: Tensor, size: Tensor, threshold: float) -> Tensor:
    """Returns boolean masks [objects, *size], from each object's small map of probabilities."""
    limits = size.flip(0).float()
    # Like mmdet on a CPU, this looks at one more pixel on each side of a box.
    starts = (boxes[:, :2].floor() - 1).clamp(min=0).minimum(limits - 1)
    ends = (boxes[:, 2:].ceil() + 1).minimum(limits).maximum(starts + 1)
    margins = torch.cat([starts, limits - ends], dim=1)[:, [1, 0, 3, 2]].long()
    return _Paste.apply(chances, boxes, torch.cat([starts, ends], dim=1), margins, size, threshold)


class _Paste(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, chances: Tensor, *inputs: Any) -> Tensor:
        """Gives the trace the result's type. No later step reads the values."""
        *_, size, _ = inputs
        return torch.zeros(len(chances), *size.tolist(), dtype=torch.bool)

    @staticmethod
    def symbolic(g: Any, chances: Any, *inputs: Any) -> Any:
        *tensors, threshold = inputs
        masks = g.op(f"{_DOMAIN}::Paste", chances, *tensors, threshold_f=threshold)
        return masks.setType(chances.type().with_dtype(torch.bool).with_sizes([None] * 3))


def with_pasting_loop(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Returns a traced model with standard operators in the place of `pasted`."""
    own = [each for each in model.opset_import if each.domain == _DOMAIN]
    if not own:
        return model
    header = f'<domain: "{_DOMAIN}", opset_import: ["": {opset}, "{_DOMAIN}": 1]>'
    model.functions.extend(onnx.parser.parse_function(header + text) for text in (_SPREAD, _PASTE))
    model = onnx.inliner.inline_local_functions(model)
    model.opset_import.remove(own[0])
    return model
