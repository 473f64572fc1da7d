from importlib.util import find_spec

import numpy as np
import pytest
import torch
from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask

from cmt_dense.analysis.speed.contenders import in_openvino
from cmt_dense.inference.export.masks import pasted
from cmt_dense.inference.export.operators import trace
from cmt_dense.inference.onnx_model import open_session

SIZE = (37, 52)
# Inside, the whole image, in its far corner, thinner than a pixel, and over two of its edges.
BOXES = [[3.3, 7.8, 30.1, 20.4], [0, 0, 52, 37], [45.5, 30.2, 52, 37], [9.2, 4, 9.9, 30]]
BOXES += [[-8.5, -3, 12, 50]]


class Pasting(torch.nn.Module):
    def forward(self, rows):
        chances = rows[:, 4:].reshape(-1, 6, 5)
        return pasted(chances, rows[:, :4], torch.tensor(SIZE), 0.4)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_masks_are_pasted_as_mmdet_pastes_them(runtime):
    if not find_spec(runtime):
        pytest.skip(f"needs {runtime}")
    boxes = torch.tensor(BOXES)
    chances = torch.rand(len(boxes), 1, 6, 5, generator=torch.Generator().manual_seed(0))
    rows = torch.cat([boxes, chances.flatten(1)], dim=1)
    axes = {0: "objects"}
    file = trace(Pasting(), rows[:2], {"rows": axes}, {"masks": axes}).SerializeToString()

    def run(rows):
        if runtime == "openvino":
            return in_openvino(file, 1)(rows.numpy())[0]
        return open_session(file).run(None, {"rows": rows.numpy()})[0]

    expected = _do_paste_mask(chances, boxes, *SIZE, skip_empty=False)[0] >= 0.4
    assert expected.flatten(1).any(dim=1).all()
    np.testing.assert_array_equal(run(rows), expected)
    assert run(rows[:0]).shape == (0, *SIZE)
