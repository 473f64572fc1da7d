"""Write a trained model as one ONNX file, and check it against PyTorch."""

import argparse
from pathlib import Path
from shlex import quote
from typing import Any

from cmt_dense.cli.common import add_cfg_options, add_image_size, positive_int
from cmt_dense.compat.environment import require_onnx


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("work_dir", help="a work directory, a checkpoint in one, or a config")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.onnx")
    parser.add_argument("--checkpoint", metavar="FILE", help="by default, the run's last")
    add_image_size(parser, help="what the file scales images to fit; by default, as in training")
    parser.add_argument(
        "--no-resize",
        dest="resize",
        action="store_false",
        help="run each image at the size that it has; you then scale it yourself",
    )
    parser.add_argument("--int8", action="store_true", help="smaller and faster, and less exact")
    parser.add_argument(
        "--images",
        type=Path,
        metavar="DIR",
        help="to check and calibrate on; by default, the run's",
    )
    parser.add_argument("--max-objects", type=positive_int, metavar="N", help="to keep in an image")
    add_cfg_options(parser)


def run(out: Path, **options: Any) -> None:
    require_onnx("export")
    from cmt_dense.inference.export import export

    print(f"Checked against PyTorch {export(out=out, **options)}")
    print(f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")
    print(f"To score it: cmt-dense test {quote(options['work_dir'])} --onnx {quote(str(out))}")
