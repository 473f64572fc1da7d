"""Write a trained model as one file: .safetensors for cmt-dense, or .onnx for other runtimes."""

import argparse
from pathlib import Path
from typing import Any

import cmt_dense
from cmt_dense.cli.common import MODEL_HELP
from cmt_dense.options.commands import ExportOptions
from cmt_dense.options.declaring import add_flags
from cmt_dense.options.wording import invocation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.safetensors|FILE.onnx")
    add_flags(parser, ExportOptions)


def run(model: str, out: Path, **options: Any) -> None:
    if agreement := cmt_dense.export(model, out, **options).agreement:
        print(f"Checked against PyTorch {agreement}")
    print(f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")
    if options["portable"]:
        print("Its input is `images`: float32 [batch, 3, height, width], in RGB from 0 to 255")
        return
    if agreement:
        from cmt_dense.runs.model_file import is_model_file

        named = filter(None, (model, options["checkpoint"]))
        data = "DIR" if is_model_file(model) else None
        print(f"To score it: {invocation('test', *named, onnx=out, data=data)}")
    print(f"Next: {invocation('predict', out, 'IMAGES')}")
