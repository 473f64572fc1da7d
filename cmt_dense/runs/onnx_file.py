"""Opens a model that was exported as ONNX. Importing this needs the `export` extra."""

from pathlib import Path

import numpy as np
import onnxruntime
import torch

from cmt_dense.errors import UserError
from cmt_dense.failures import first_line
from cmt_dense.runs.model_card import ModelCard

PORTABLE_INPUT = "images"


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
        self.card = ModelCard.from_metadata(self._session.get_modelmeta().custom_metadata_map, path)
        if any(each.name == PORTABLE_INPUT for each in self._session.get_inputs()):
            raise UserError(
                f"{path}: is a portable file, which leaves resizing and NMS to your own program. "
                "To run a model here, use its work directory or an ordinary export"
            )

    def run(self, image: np.ndarray) -> dict[str, np.ndarray]:
        """The outputs for one image as a model sees it, by name. The file takes raw values."""
        try:
            values = self._session.run(None, {"image": self.card.record.pixels.restored(image)})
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
