"""Runs a written file in ONNX Runtime, and holds it to what OpenMMLab computes in PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
        counts.append(_ANSWERS[trained.task][0](found, sample))
    sizes = [(image.shape[1], image.shape[0]) for image in images]
    agreed, compared = map(int, np.sum(counts, axis=0))
    errors = float(np.max(grey_levels)), float(np.max(feature_errors))
    return Agreement(sizes, *errors, agreed, compared, _ANSWERS[trained.task][1])


def open_session(model: bytes, threads: int = 0) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.log_severity_level = 4  # errors are raised anyway
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _objects(found: Mapping[str, np.ndarray], sample: Any) -> tuple[int, int]:
    expected, agreed = sample.pred_instances.numpy(), 0
    for row in range(len(expected)):
        twins = np.flatnonzero(
            (found["labels"] == expected.labels[row])
            & (abs(found["scores"] - expected.scores[row]) < 1e-3)
            & (abs(found["boxes"] - expected.bboxes[row]) < 0.5).all(axis=1)
        )
        if len(twins) and "masks" in found:
            mask = expected.masks[row]
            agreed += (found["masks"][twins[0]] != mask).sum() <= 2 + 0.02 * mask.sum()
        else:
            agreed += len(twins) > 0
    return agreed, max(len(expected), len(found["labels"]))


def _pixels(found: Mapping[str, np.ndarray], sample: Any) -> tuple[int, int]:
    return (found["labels"] == sample.pred_sem_seg.data[0].numpy()).sum(), found["labels"].size


def _scores(found: Mapping[str, np.ndarray], sample: Any) -> tuple[int, int]:
    return int(np.allclose(found["scores"], sample.pred_score.numpy(), 1e-2, 1e-5)), 1


_ANSWERS = {
    "detection": (_objects, "objects"),
    "instance": (_objects, "objects"),
    "semantic": (_pixels, "pixels"),
    "classification": (_scores, "images"),
}
