"""Compare trained models: their scores, costs and settings."""

import argparse
from typing import Any

import cmt_dense
from cmt_dense.cli.common import add_further_data
from cmt_dense.options.commands import CompareOptions
from cmt_dense.options.declaring import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = (
        "a work directory, a checkpoint in one, or a .safetensors file; the first is the baseline"
    )
    parser.add_argument("runs", nargs="+", metavar="WORK_DIR", help=help)
    add_flags(parser, CompareOptions)
    add_further_data(parser)


def run(**options: Any) -> None:
    print(cmt_dense.compare(**options))
