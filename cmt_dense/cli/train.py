"""Train a model."""

import argparse
import os
from typing import Any

from cmt_dense.cli.common import add_run_arguments, positive_int, print_outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument(
        "--pretrained", metavar="FILE|URL|none", help="the backbone's starting weights"
    )
    parser.add_argument(
        "--epochs", type=positive_int, metavar="N", help="warm-up and decay scale with it"
    )
    parser.add_argument("--batch-size", type=positive_int, metavar="N", help="per device")
    parser.add_argument("--seed", type=_seed, metavar="N")
    parser.add_argument(
        "--amp",
        nargs="?",
        const="auto",
        choices=["auto", "fp16", "bf16"],
        help="mixed precision; alone, fp16 on CUDA and bf16 on a CPU",
    )
    parser.add_argument(
        "--auto-scale-lr", action="store_true", help="scale the learning rate with the total batch"
    )
    parser.add_argument(
        "--resume",
        nargs="?",
        const="auto",
        metavar="CHECKPOINT",
        help="continue a run; alone, from the work directory's last checkpoint",
    )


def run(config: str, local_rank: int, **options: Any) -> None:
    # Imported here, so that --help need not load mmdet.
    from cmt_dense.engine.training import TrainOptions, train

    os.environ.setdefault("LOCAL_RANK", str(local_rank))
    print_outcome(*train(config, TrainOptions(**options)))


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"must be from 0 to {2**31 - 1}, not {text!r}")
    return int(text)
