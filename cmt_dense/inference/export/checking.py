"""Runs a written file in ONNX Runtime, and holds it to what OpenMMLab computes in PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from cmt_dense.inference.export.graphs import PROBES, flattened
from cmt_dense.inference.trained import TrainedModel

_MOST_GREY_LEVELS = 0.5  # on average; the libraries round their resizing differently
_MOST_FEATURE_ERROR = 1e-3  # of the features' norm
_MOST_INT8_ERROR = 0.25
_LEAST_AGREEMENT = 0.98  # near-equal scores may fall either way


@dataclass(frozen=True)
class Agreement:
    sizes: list[tuple[int, int]]
    grey_levels: float
    feature_error: float
    agreed: int
    compared: int
    unit: str
    int8_error: float | None = None  # as `feature_error`; the rest is of the float32 model

    @property
    def holds(self) -> bool:
        return (
            self.grey_levels <= _MOST_GREY_LEVELS
            and self.feature_error <= _MOST_FEATURE_ERROR
            and (self.int8_error or 0) <= _MOST_INT8_ERROR
            and self.agreed >= _LEAST_AGREEMENT * self.compared
        )

    def __str__(self) -> str:
        answers = f"{self.agreed:,} of {self.compared:,} {self.unit} agree"
        return (
            f"at {', '.join(f'{width} by {height}' for width, height in self.sizes)}: "
            f"resized pixels differ by {self.grey_levels:.2f} grey levels, features by "
            f"{self.feature_error:.0e}, and {answers if self.compared else 'neither finds objects'}"
        ) + (
            ""
            if self.int8_error is None
            else f". In int8, features differ by {self.int8_error:.1%}"
        )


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


def open_session(model: bytes, threads: int = 0) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.log_severity_level = 4  # errors are raised anyway
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
