"""Exports ONNX for TensorRT and phones, with standard operators, fixed sizes and no NMS."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from cmt_dense.errors import UserError
from cmt_dense.inference.export import Agreement, as_onnx
from cmt_dense.inference.export.as_onnx import in_pytorch, with_probes
from cmt_dense.inference.export.families import PortableForm
from cmt_dense.inference.export.graphs import PortableModel, as_loaded
from cmt_dense.inference.export.operators import trace
from cmt_dense.inference.model import TrainedModel
from cmt_dense.inference.onnx_model import PORTABLE_INPUT
from cmt_dense.options.commands import ExportOptions

_CHECKED_BATCH = 2
_USUAL_PHOTO = (640, 480)


def write_portable(options: ExportOptions) -> Agreement:
    if options.int8:
        raise UserError("--int8 is for ONNX Runtime. Quantise a --portable file in its own runtime")
    if not options.resize:
        raise UserError("--portable never resizes. Give its size with --image-size W H")
    trained = as_onnx.model_to_trace(options)
    module = PortableModel(trained)
    # The check looks for PyTorch's boxes among the file's, and a vote would move them.
    for part in trained.model.children():
        (getattr(part, "test_cfg", None) or {}).pop("box_voting", None)
    photos = as_onnx.typical_photos(trained, options.images)
    size = _fixed_size(trained, module.form, options.size)
    batch = options.batch_size
    rule = trained.setup.record.pixels
    outputs = [*module.form.outputs, "features"]
    images = as_onnx.at_sizes(photos, [size] * (batch or _CHECKED_BATCH), rule)
    with as_onnx.partial_file(Path(options.out)) as partial:
        with as_onnx.explaining_trace(trained):
            model = portable_graph(module, size, batch, outputs, rule.file_bands)
        mean, _, is_rgb = module.intake.normalization
        grey = np.resize(np.round(mean if is_rgb else mean[::-1]), (1, 1, rule.channels))
        colour = json.dumps(rule.restored(grey.astype(np.uint8)).ravel().tolist())
        as_onnx.finish(model, len(module.form.outputs), trained, padding=colour)
        partial.write_bytes(model.SerializeToString())
        agreement = _compare(partial, trained, module.form, images)
        as_onnx.require_holds(agreement, trained)
        return agreement


def portable_graph(
    module: nn.Module,
    size: Sequence[int],
    batch: int | None,
    outputs: Sequence[str],
    bands: int = 3,
) -> onnx.ModelProto:
    """Traces `module` at a fixed image size. Without `batch`, the graph takes any batch size."""
    axes = {} if batch else {0: "batch"}
    example = torch.zeros(batch or 1, bands, *size[::-1])
    named = {PORTABLE_INPUT: axes}, dict.fromkeys(outputs, axes)
    return _folded(trace(module, example, *named, is_standard=True, is_fixed=True))


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Precomputes what depends only on sizes, such as the position bias.

    A phone's runtime may lack the operators that compute it.
    """
    with TemporaryDirectory() as folder:
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        settings.optimized_model_filepath = str(path := Path(folder, "folded.onnx"))
        settings.log_severity_level = 4
        onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
        folded = onnx.load(path)
    del folded.opset_import[:]  # ONNX Runtime adds all its own opsets, though none is used
    folded.opset_import.extend(model.opset_import)
    onnx.checker.check_model(folded)
    return folded


def _fixed_size(
    trained: TrainedModel, form: PortableForm, asked: tuple[int, int] | None
) -> tuple[int, int]:
    """Returns the file's input size: by default, that at which the model sees a typical image."""
    if asked and not form.is_cropped:
        return asked
    typical = trained.setup.record.typical_image or _USUAL_PHOTO
    _, height, width = trained.blank(typical)["inputs"][0].shape
    return width, height


def _compare(
    path: Path, trained: TrainedModel, form: PortableForm, images: Sequence[np.ndarray]
) -> Agreement:
    pixels: Tensor = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).float().contiguous()
    rule = trained.setup.record.pixels
    raw = np.stack(list(map(rule.restored, images))).transpose(0, 3, 1, 2).astype(np.float32, "C")
    outputs = with_probes(path, ["features"])({PORTABLE_INPUT: raw})
    errors = []
    counts = []
    for row, image in enumerate(images):
        found = {name: values[row] for name, values in outputs.items()}
        batch = trained.prepare(image, None if form.is_cropped else (1.0, 1.0))
        batch["inputs"] = [as_loaded(pixels[row], rule)]
        sample, error = in_pytorch(trained, batch, found["features"])
        errors.append(error)
        counts.append(trained.task.agreement(form.comparable(found, sample), sample))
    agreed, compared = map(int, np.sum(counts, axis=0))
    size = (images[0].shape[1], images[0].shape[0])
    return Agreement([size], None, float(np.max(errors)), agreed, compared, trained.task.unit)
