"""Predicts with an exported ONNX file. It imports neither PyTorch nor OpenMMLab."""

import hashlib
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

from cmt_dense.console import warn
from cmt_dense.errors import UserError, first_line
from cmt_dense.inference.base import Model
from cmt_dense.options.commands import PredictorOptions
from cmt_dense.options.declaring import flag_name
from cmt_dense.postprocessing import BY_NAME
from cmt_dense.runs.card import facts_of_card
from cmt_dense.structures import COCO_MOST_OBJECTS

PORTABLE_INPUT = "images"
NO_RESIZE_KEY = "no_resize"  # in the metadata of a file that runs each image at its own size
_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_FIXED_OPTIONS = (
    "checkpoint",
    "image_size",
    "max_objects",
    "cfg_options",
    "tile",
    "scale",
    "compile",
)


class OnnxFile:
    def __init__(self, path: Path, device: str | None) -> None:
        providers = _providers(device)
        if not path.is_file():
            raise UserError(f"{path}: no such model file")
        try:
            # As bytes, so that the file cannot name other files to read.
            self._session = open_session(path.read_bytes(), providers=providers)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise UserError(f"{path}: cannot be read as ONNX ({str(error)[:200]})") from error
        if device and providers[0] != _CPU and _CUDA not in self._session.get_providers():
            raise UserError(f"--device {device}: ONNX Runtime could not start its CUDA provider")
        self.path = path
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.facts = facts_of_card(metadata, path)
        self.resizes = NO_RESIZE_KEY not in metadata
        if any(each.name == PORTABLE_INPUT for each in self._session.get_inputs()):
            raise UserError(
                f"{path}: is a portable file, which leaves resizing and NMS to your own program. "
                "To run a model here, use its work directory or an ordinary export"
            )

    def run(self, image: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the outputs, by name, for an image that is already scaled to 8 bits.

        The file takes raw values, so that scaling is undone first.
        """
        try:
            values = self._session.run(None, {"image": self.facts.record.pixels.restored(image)})
        except Exception as error:
            raise UserError(
                f"{self.path}: failed on an image ({first_line(error)[:200]})"
            ) from error
        return {
            each.name: value
            for each, value in zip(self._session.get_outputs(), values, strict=True)
        }


def open_session(
    model: bytes, threads: int = 0, providers: Sequence[Any] = (_CPU,)
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    asked = os.environ.get("OMP_NUM_THREADS", "")  # as PyTorch reads it
    options.intra_op_num_threads = threads or (int(asked) if asked.isdecimal() else 0)
    options.log_severity_level = 4  # errors are raised anyway
    return onnxruntime.InferenceSession(model, options, list(providers))


def _providers(device: str | None) -> list[Any]:
    """Returns ONNX Runtime's providers for --device. By default, CUDA is first if it is there."""
    has_cuda = _CUDA in onnxruntime.get_available_providers()
    if device == "cpu" or not (device or has_cuda):
        return [_CPU]
    if not (named := re.fullmatch(r"cuda(?::(\d+))?", device or "cuda")):
        raise UserError(f"--device {device}: an ONNX file runs on cpu or cuda")
    if not has_cuda:
        raise UserError(
            f"--device {device}: this ONNX Runtime has no CUDA provider. Replace it with: "
            "pip uninstall -y onnxruntime && pip install onnxruntime-gpu"
        )
    return [(_CUDA, {"device_id": int(named[1] or 0)}), _CPU]


class OnnxModel(Model):
    def __init__(self, path: Path, options: PredictorOptions) -> None:
        for name in _FIXED_OPTIONS:
            if getattr(options, name):
                raise UserError(
                    f"{path}: an ONNX file fixes its model and its resizing, so it takes no "
                    f"{flag_name(name)}. Use the work directory, or a .safetensors file"
                )
        self._file = OnnxFile(path, options.device)
        self.facts = self._file.facts
        task = BY_NAME.get(str(self.facts.task))
        if task is None:
            raise UserError(
                f"{path}: is for the task {self.facts.task!r:.60}, which needs a newer cmt-dense"
            )
        self.task = task
        self._has_warned = False
        self.record = self.facts.record
        self.metainfo = dict(self.facts.metainfo)

    def predict(self, images: Sequence[np.ndarray], scale: object = None) -> list[Any]:
        """Predicts on one image at a time. `scale` is ignored, since the file does the resizing."""
        return list(map(self._predict, images))

    def _predict(self, image: np.ndarray) -> Any:
        height, width = image.shape[:2]
        shrink = math.sqrt(self.task.most_pixels(len(self.classes)) / (width * height))
        if shrink < 1 and self._file.resizes:  # the masks of a phone's photo would take gigabytes
            size = max(1, int(width * shrink)), max(1, int(height * shrink))
            bands = (Image.fromarray(band) for band in np.moveaxis(image, 2, 0))
            smaller = [np.asarray(band.resize(size, Image.Resampling.BILINEAR)) for band in bands]
            return self.task.enlarged(self._run(np.stack(smaller, axis=2)), (width, height))
        return self._run(image)

    def _run(self, image: np.ndarray) -> Any:
        outputs = self._file.run(image)
        count = len(outputs.get("boxes", ()))
        is_full = count and count % COCO_MOST_OBJECTS == 0
        if is_full and outputs["scores"].min() >= (self.threshold or 0) and not self._has_warned:
            self._has_warned = True
            warn(
                f"{self._file.path}: found {count} objects, which may be the limit that it was "
                "exported with. To count more, export it again without --max-objects"
            )
        return self.task.read_exported(outputs, (image.shape[1], image.shape[0]), self.classes)

    def fingerprint(self) -> object:
        return hashlib.sha256(self._file.path.read_bytes()).hexdigest()
