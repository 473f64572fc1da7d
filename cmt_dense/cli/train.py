"""Train a model."""

import argparse
import os
import time
from typing import Any

from cmt_dense.cli.common import add_local_rank, print_outcome
from cmt_dense.flags.commands import TrainOptions
from cmt_dense.flags.declaring import add_flags

_MOST_START_UP_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a config file, a shipped config's name or a work directory")
    add_flags(parser, TrainOptions)
    add_local_rank(parser)


def run(local_rank: str, **options: Any) -> None:
    # In a new process, the processor time so far is what the imports took.
    started = time.monotonic() - min(time.process_time(), _MOST_START_UP_SECONDS)
    from cmt_dense.engine.training import train

    os.environ.setdefault("LOCAL_RANK", local_rank)
    print_outcome(train(TrainOptions(**options), started))
