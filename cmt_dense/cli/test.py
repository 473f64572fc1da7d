"""Evaluate a trained model."""

import argparse
import os
from typing import Any

from cmt_dense.cli.common import MODEL_HELP, add_local_rank, print_outcome
from cmt_dense.compat.environment import require_onnx
from cmt_dense.errors import UserError
from cmt_dense.flags.commands import EvaluateOptions
from cmt_dense.flags.declaring import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("checkpoint", nargs="?", help="by default, the work directory's last")
    add_flags(parser, EvaluateOptions)
    add_local_rank(parser)


def run(local_rank: str, **options: Any) -> None:
    # Imported here, so that --help need not load mmdet.
    from mmengine.dist import is_main_process

    from cmt_dense.engine.evaluation import evaluate
    from cmt_dense.engine.report import REPORT_FILE

    os.environ.setdefault("LOCAL_RANK", local_rank)
    hooks = []
    if (onnx := options["onnx"]) is not None:
        require_onnx("--onnx")
        if options["tta"] or options["image_size"] or options["max_objects"]:
            raise UserError("--onnx: the file fixes what --tta, --image-size and --max-objects set")
        from cmt_dense.inference.export.scoring import ExportedModelHook

        hooks.append(ExportedModelHook(onnx))
    print_outcome(outcome := evaluate(EvaluateOptions(**options), hooks))
    folder = outcome.folder
    if is_main_process() and (folder / REPORT_FILE).is_file():
        print(f"The report is {folder / REPORT_FILE}")
