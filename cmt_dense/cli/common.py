"""What several commands share."""

import argparse
from typing import Any

MODEL_HELP = "a work directory, a checkpoint in one, or a config"


def add_local_rank(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--local-rank", "--local_rank", default="0", help="set by launchers")


def print_outcome(outcome: Any) -> None:
    from mmengine.dist import is_main_process

    if is_main_process():
        warnings = (f"Warning: {caveat}" for caveat in outcome.caveats)
        print(*outcome.summary, *warnings, f"Results are in {outcome.folder}", sep="\n")
