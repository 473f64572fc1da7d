"""Evaluate a trained model."""

import argparse
import os
from pathlib import Path
from typing import Any

from cmt_dense.cli.common import add_run_arguments, print_outcome
from cmt_dense.compat.environment import require_onnx
from cmt_dense.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("checkpoint", nargs="?", help="by default, the work directory's last")
    parser.add_argument(
        "--split",
        choices=["train", "val", "test", "all"],
        help="of the data; by default, val. `all` is the whole of an export without splits",
    )
    parser.add_argument(
        "--out", metavar="FILE.pkl|DIR", help="pickle the detections, or save the masks as PNG"
    )
    parser.add_argument("--show", action="store_true", help="show each result in a window")
    parser.add_argument("--show-dir", metavar="DIR", help="save each result as a picture")
    parser.add_argument("--wait-time", type=float, default=2, help="seconds per window")
    parser.add_argument("--tta", action="store_true", help="test-time augmentation")
    parser.add_argument("--onnx", type=Path, metavar="FILE", help="score this export of the run")


def run(
    config: str, checkpoint: str | None, local_rank: int, onnx: Path | None, **options: Any
) -> None:
    # Imported here, so that --help need not load mmdet.
    from mmengine.dist import is_main_process

    from cmt_dense.engine.evaluation import EvaluateOptions, evaluate
    from cmt_dense.engine.report import REPORT_FILE

    os.environ.setdefault("LOCAL_RANK", str(local_rank))
    hooks = []
    if onnx is not None:
        require_onnx("--onnx")
        if options["tta"] or options["image_size"] or options["max_objects"]:
            raise UserError("--onnx: the file fixes what --tta, --image-size and --max-objects set")
        from cmt_dense.inference.export.scoring import ExportedModelHook

        hooks.append(ExportedModelHook(onnx))
    folder, metrics = evaluate(config, checkpoint, EvaluateOptions(**options), hooks)
    print_outcome(folder, metrics)
    if is_main_process() and (folder / REPORT_FILE).is_file():
        print(f"The report is {folder / REPORT_FILE}")
