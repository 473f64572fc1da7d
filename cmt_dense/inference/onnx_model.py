"""Predicts with an exported ONNX file. It needs the `export` extra."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from mmengine.config import Config

from cmt_dense.console import warn
from cmt_dense.errors import UserError, first_line
from cmt_dense.inference.model import Model
from cmt_dense.options.commands import PredictorOptions
from cmt_dense.options.declaring import flag_name
from cmt_dense.runs.model_file import facts_of_card
from cmt_dense.runs.record import Setup
from cmt_dense.structures import COCO_MOST_OBJECTS
from cmt_dense.tasks import task_named

PORTABLE_INPUT = "images"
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
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"{path}: no such model file")
        try:
            # As bytes, so that the file cannot name other files to read.
            self._session = open_session(path.read_bytes())
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise UserError(f"{path}: cannot be read as ONNX ({str(error)[:200]})") from error
        self.path = path
        self.facts = facts_of_card(self._session.get_modelmeta().custom_metadata_map, path)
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


def open_session(model: bytes, threads: int = 0) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.log_severity_level = 4  # errors are raised anyway
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class OnnxModel(Model):
    def __init__(self, path: Path, options: PredictorOptions) -> None:
        for name in _FIXED_OPTIONS:
            if getattr(options, name):
                raise UserError(
                    f"{path}: an ONNX file fixes its model and its resizing, so it takes no "
                    f"{flag_name(name)}. Use the work directory, or a .safetensors file"
                )
        if options.device not in (None, "cpu"):
            raise UserError(f"--device {options.device}: an ONNX file runs on the CPU here")
        self._file = OnnxFile(path)
        self.facts = self._file.facts
        task = task_named(self.facts.task)
        if task is None:
            raise UserError(
                f"{path}: is for the task {self.facts.task!r:.60}, which needs a newer cmt-dense"
            )
        self.task = task
        self._has_warned = False
        self.setup = Setup(Config(), self.facts.record)
        self.metainfo = dict(self.facts.metainfo)

    def predict(self, images: Sequence[np.ndarray], scale: object = None) -> list[Any]:
        """Predicts on one image at a time. `scale` is ignored, since the file does the resizing."""
        outputs = list(map(self._file.run, images))
        for scores in (each["scores"] for each in outputs if "boxes" in each):
            is_full = len(scores) >= COCO_MOST_OBJECTS and len(scores) % COCO_MOST_OBJECTS == 0
            if is_full and scores.min() >= (self.threshold or 0) and not self._has_warned:
                self._has_warned = True
                warn(
                    f"{self._file.path}: found {len(scores)} objects, which may be the limit that "
                    "it was exported with. To count more, export it again without --max-objects"
                )
        sizes = ((x.shape[1], x.shape[0]) for x in images)
        return [
            self.task.read_exported(each, size, self.classes)
            for each, size in zip(outputs, sizes, strict=True)
        ]

    def fingerprint(self) -> object:
        return hashlib.sha256(self._file.path.read_bytes()).hexdigest()
