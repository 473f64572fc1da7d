"""Runs a written file in ONNX Runtime, and holds it to what OpenMMLab computes in PyTorch."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from cmt_dense.inference.export.agreement import Agreement
from cmt_dense.inference.export.graphs import PROBES, flattened
from cmt_dense.inference.export.intake import as_loaded
from cmt_dense.inference.trained import TrainedModel
from cmt_dense.runs.onnx_file import open_session
from cmt_dense.tasks.base import Arrays
from cmt_dense.tasks.forward import Batch


def compare(
    path: Path, trained: TrainedModel, images: Sequence[np.ndarray], resize: bool
) -> Agreement:
    run, rule = with_probes(path, PROBES), trained.setup.record.pixels
    grey_levels, feature_errors, counts = [], [], []
    for image in images:
        found = run({"image": rule.restored(image)})
        batch = trained.prepare(image, None if resize else (1.0, 1.0))
        theirs, ours = (
            batch["inputs"][0].float(),
            as_loaded(torch.from_numpy(found["resized"][0]), rule),
        )
        grey_levels.append((theirs - ours).abs().mean().item())
        # From the same pixels on, the two must agree closely.
        sample, error = in_pytorch(trained, batch | {"inputs": [ours]}, found["features"])
        feature_errors.append(error)
        counts.append(trained.task.agreement(found, sample))
    sizes = [(image.shape[1], image.shape[0]) for image in images]
    agreed, compared = map(int, np.sum(counts, axis=0))
    errors = float(np.max(grey_levels)), float(np.max(feature_errors))
    return Agreement(sizes, *errors, agreed, compared, trained.task.unit)


def with_probes(path: Path, probes: Iterable[str]) -> Callable[[Arrays], Arrays]:
    model = onnx.load(path, format="protobuf")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in probes)
    session = open_session(model.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def in_pytorch(trained: TrainedModel, batch: Batch, features: np.ndarray) -> tuple[Any, float]:
    """PyTorch's prediction for one image, and how far `features` are from its own."""
    with torch.no_grad():
        prepared = trained.model.data_preprocessor(batch)
        own = flattened(trained.model.extract_feat(prepared["inputs"])).numpy()
        (sample,) = trained.model(**prepared, mode="predict")
    return sample, float(np.linalg.norm(own - features) / np.linalg.norm(own))
