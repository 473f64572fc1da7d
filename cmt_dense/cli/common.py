"""What several commands share."""

import argparse

MODEL_HELP = "a work directory, a checkpoint in one, an exported file, or a config"


def add_local_rank(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--local-rank", "--local_rank", default="0", help="set by launchers")
