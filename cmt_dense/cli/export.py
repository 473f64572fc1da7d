"""Write a trained model as one ONNX file, and check it against PyTorch."""

import argparse
from pathlib import Path
from shlex import quote
from typing import Any

from cmt_dense.cli.common import MODEL_HELP
from cmt_dense.compat.environment import require_onnx
from cmt_dense.flags.commands import ExportOptions
from cmt_dense.flags.declaring import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("work_dir", help=MODEL_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.onnx")
    add_flags(parser, ExportOptions)


def run(out: Path, **options: Any) -> None:
    require_onnx("export")
    from cmt_dense.inference.export import export

    print(f"Checked against PyTorch {export(out=out, **options)}")
    print(f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")
    print(f"To score it: cmt-dense test {quote(options['work_dir'])} --onnx {quote(str(out))}")
