"""Find the labels that a trained model disagrees with."""

import argparse
from typing import Any

import cmt_dense
from cmt_dense.cli.common import add_further_data
from cmt_dense.options.commands import ReviewOptions
from cmt_dense.options.declaring import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a work directory, a checkpoint in one, or a .safetensors file"
    )
    add_flags(parser, ReviewOptions)
    add_further_data(parser)


def run(**options: Any) -> None:
    print(cmt_dense.review(**options))
