"""An exported ONNX file, as a model to predict with."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from cmt_dense.errors import UserError
from cmt_dense.flags.commands import PredictorOptions
from cmt_dense.flags.declaring import flag_name
from cmt_dense.inference.model import Model
from cmt_dense.runs.onnx_file import OnnxFile
from cmt_dense.runs.record import Setup
from cmt_dense.tasks import task_named


class OnnxModel(Model):
    def __init__(self, path: Path, options: PredictorOptions) -> None:
        for name in (
            "checkpoint",
            "image_size",
            "max_objects",
            "cfg_options",
            "tile",
            "scale",
            "compile",
        ):
            if getattr(options, name):
                raise UserError(
                    f"{path}: an ONNX file fixes its model and its resizing, so it takes no "
                    f"{flag_name(name)}. Use the work directory, or a .safetensors file"
                )
        if options.device not in (None, "cpu"):
            raise UserError(f"--device {options.device}: an ONNX file runs on the CPU here")
        self._file = OnnxFile(path)
        card, self.checkpoint = self._file.card, str(path)
        if (task := task_named(card.task)) is None:
            raise UserError(
                f"{path}: is for the task {card.task!r:.60}, which needs a newer cmt-dense"
            )
        self.task, self.setup = task, Setup(Config(), card.record)
        self.metainfo, self.validated_threshold = card.metainfo, card.threshold

    def predict(self, images: Sequence[np.ndarray], scale: object = None) -> list[Any]:
        """The file takes one image at a time, and scales it by itself."""
        return [
            self.task.read_exported(self._file.run(x), (x.shape[1], x.shape[0]), self.classes)
            for x in images
        ]

    def fingerprint(self) -> object:
        return hashlib.sha256(self._file.path.read_bytes()).hexdigest()
