"""Writes a trained model as one file for ONNX Runtime."""

from typing import Any

from cmt_dense.flags.commands import ExportOptions
from cmt_dense.flags.declaring import StrPath
from cmt_dense.inference.export.checking import Agreement
from cmt_dense.inference.export.writing import write_onnx


def export(
    work_dir: StrPath, out: StrPath, checkpoint: StrPath | None = None, **options: Any
) -> Agreement:
    return write_onnx(ExportOptions(work_dir, out, checkpoint=checkpoint, **options))
