"""Make starting weights: distil a backbone on unlabelled images, then train a detector."""

import argparse
import os
from pathlib import Path
from typing import Any

import cmt_dense
from cmt_dense.cli.common import add_local_rank
from cmt_dense.options.commands import PretrainOptions
from cmt_dense.options.declaring import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images", type=Path, nargs="*", metavar="IMAGES", help="folders of images or videos"
    )
    add_flags(parser, PretrainOptions)
    add_local_rank(parser)


def run(local_rank: str, **options: Any) -> None:
    os.environ.setdefault("LOCAL_RANK", local_rank)
    cmt_dense.pretrain(**options)
