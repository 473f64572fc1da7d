"""Writes the starting weights that `pretrain` has made, in the form that the shipped ones have."""

import json
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.models.weights import CLASSES_KEY, weights_in
from cmt_dense.runs.checkpoint_info import CheckpointInfo
from cmt_dense.writing import replacing


def write_weights(checkpoint: Path, out: Path) -> None:
    """The backbone of a checkpoint in float16, with its neck and head if it has them."""
    contents = read_checkpoint(checkpoint)
    tensors = {
        name: _compact(name, tensor)
        for name, tensor in weights_in(contents, checkpoint).items()
        if not name.startswith("distillation.") and not name.endswith("num_batches_tracked")
    }
    metadata = {"format": "pt"}
    if classes := CheckpointInfo.within(contents, str(checkpoint)).metainfo.get("classes"):
        metadata[CLASSES_KEY] = json.dumps(list(classes))
    with replacing(out) as partial:
        partial.write_bytes(save(tensors, metadata))


def _compact(name: str, tensor: Tensor) -> Tensor:
    # A variance can lie outside float16's range.
    return (tensor if name.endswith("running_var") else tensor.half()).contiguous()
