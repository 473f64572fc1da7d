"""Train a model."""

import argparse
import os
import re
import time
from typing import Any

from cmt_dense.cli.common import (
    add_holdout_arguments,
    add_run_arguments,
    positive_int,
    print_outcome,
    seed,
)

_MOST_START_UP_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_holdout_arguments(parser)
    parser.add_argument(
        "--pretrained", metavar="FILE|URL|none", help="the backbone's starting weights"
    )
    parser.add_argument(
        "--finetune",
        metavar="WORK_DIR|FILE",
        help="start from a trained model; with other classes, its class layers start anew",
    )
    parser.add_argument(
        "--max-time",
        type=duration,
        metavar="TIME",
        help="fit the whole schedule, and the last evaluation, into a time such as 45m or 1h30m",
    )
    parser.add_argument(
        "--epochs", type=positive_int, metavar="N", help="warm-up and decay scale with it"
    )
    parser.add_argument("--batch-size", type=positive_int, metavar="N", help="per device")
    parser.add_argument(
        "--accumulate",
        type=positive_int,
        metavar="N",
        help="pass each batch through the model in N parts, to save memory",
    )
    parser.add_argument("--seed", type=seed, metavar="N")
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
    # In a new process, the processor time so far is what the imports took.
    started = time.monotonic() - min(time.process_time(), _MOST_START_UP_SECONDS)
    # Imported here, so that --help need not load mmdet.
    from cmt_dense.engine.training import TrainOptions, train

    os.environ.setdefault("LOCAL_RANK", str(local_rank))
    print_outcome(*train(config, TrainOptions(**options), started))


def duration(text: str) -> float:
    """In seconds, from 90, 45m, 1h30m or 1:30:00."""
    number = r"(\d+(?:\.\d+)?)"
    match = re.fullmatch(rf"(?:{number}d)?(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s?)?", text)
    match = match or re.fullmatch(r"()(\d+):(\d\d):(\d\d)", text)
    parts = zip(match.groups(), (86400, 3600, 60, 1), strict=True) if match else ()
    seconds = sum(float(value or 0) * unit for value, unit in parts)
    if not seconds or re.search(r"[dhmn][\d.]+$", text):  # 1h30 lacks its last unit
        raise argparse.ArgumentTypeError(f"must be a time such as 90s, 45m or 1h30m, not {text!r}")
    return seconds
