"""Runs a written file in ONNX Runtime, and holds it to what OpenMMLab computes in PyTorch."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch

from cmt_dense.inference.export.agreement import Agreement
from cmt_dense.inference.export.graphs import PROBES, flattened
from cmt_dense.inference.trained import TrainedModel
from cmt_dense.runs.onnx_file import open_session


def compare(
    path: Path, trained: TrainedModel, images: Sequence[np.ndarray], resize: bool
) -> Agreement:
    model = onnx.load(path, format="protobuf")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in PROBES)
    session = open_session(model.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    grey_levels, feature_errors, counts = [], [], []
    for image in images:
        found = dict(zip(names, session.run(None, {"image": image}), strict=True))
        batch = trained.prepare(image, None if resize else (1.0, 1.0))
        theirs, ours = batch["inputs"][0].float(), torch.from_numpy(found["resized"][0]).flip(0)
        grey_levels.append((theirs - ours).abs().mean().item())
        batch["inputs"] = [ours]  # from the same pixels on, the two must agree closely
        with torch.no_grad():
            prepared = trained.model.data_preprocessor(batch)
            features = flattened(trained.model.extract_feat(prepared["inputs"])).numpy()
            (sample,) = trained.model(**prepared, mode="predict")
        feature_errors.append(
            np.linalg.norm(features - found["features"]) / np.linalg.norm(features)
        )
        counts.append(trained.task.agreement(found, sample))
    sizes = [(image.shape[1], image.shape[0]) for image in images]
    agreed, compared = map(int, np.sum(counts, axis=0))
    errors = float(np.max(grey_levels)), float(np.max(feature_errors))
    return Agreement(sizes, *errors, agreed, compared, trained.task.unit)
