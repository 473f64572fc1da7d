"""Train a model."""

import argparse
import os
from typing import Any

import cmt_dense
from cmt_dense.cli.common import add_further_data, add_local_rank
from cmt_dense.options.commands import TrainOptions
from cmt_dense.options.declaring import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config",
        nargs="?",
        help="a config file or name, or a work directory; by default, one is chosen for --data",
    )
    add_flags(parser, TrainOptions)
    add_further_data(parser)
    add_local_rank(parser)


def run(local_rank: str, **options: Any) -> None:
    os.environ.setdefault("LOCAL_RANK", local_rank)
    cmt_dense.train(**options)
