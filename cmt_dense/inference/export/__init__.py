"""Writes a trained model as one file."""

from typing import Any

from cmt_dense.flags.declaring import StrPath
from cmt_dense.inference.export import writing
from cmt_dense.inference.export.agreement import Agreement


def export(
    work_dir: StrPath, out: StrPath, checkpoint: StrPath | None = None, **options: Any
) -> Agreement | None:
    """As `cmt_dense.export`, but returns only how the file agrees with PyTorch."""
    return writing.export(work_dir, out, checkpoint=checkpoint, **options).agreement
