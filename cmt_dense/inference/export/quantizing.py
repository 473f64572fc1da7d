"""Runs a model's matrix products in 8 bits. Attention and the depthwise layers stay exact."""

import logging
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime.quantization import QuantType, quantize_static

from cmt_dense.tasks.building import quietly


def quantized(
    model: onnx.ModelProto, inputs: Iterable[Mapping[str, np.ndarray]]
) -> onnx.ModelProto:
    """Each layer's range is the one that it sees on `inputs`."""
    with TemporaryDirectory() as folder, quietly(logging.WARNING):
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantize_static(
            source,
            target,
            SimpleNamespace(get_next=partial(next, iter(inputs), None)),
            op_types_to_quantize=["Conv", "MatMul"],
            nodes_to_quantize=[node.name for node in model.graph.node if _gains(node)],
            per_channel=True,
            reduce_range=True,  # or the sums would saturate on a CPU without VNNI
            activation_type=QuantType.QUInt8,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        return onnx.load(target)


def _gains(node: onnx.NodeProto) -> bool:
    if node.op_type == "MatMul":
        return bool(re.search("/lmhsa/(q|k|v|proj)/", node.name))
    is_dense = all(field.i == 1 for field in node.attribute if field.name == "group")
    return node.op_type == "Conv" and is_dense and "/stem/" not in node.name
