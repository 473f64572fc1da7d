"""Evaluate a trained model."""

import argparse
import os
from typing import Any

import cmt_dense
from cmt_dense.cli.common import MODEL_HELP, add_further_data, add_local_rank
from cmt_dense.options.commands import EvaluateOptions
from cmt_dense.options.declaring import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("checkpoint", nargs="?", help="by default, the work directory's last")
    add_flags(parser, EvaluateOptions)
    add_further_data(parser)
    add_local_rank(parser)


def run(local_rank: str, **options: Any) -> None:
    os.environ.setdefault("LOCAL_RANK", local_rank)
    cmt_dense.evaluate(**options)
