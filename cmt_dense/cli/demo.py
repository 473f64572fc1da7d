"""Train, evaluate and draw a small detector on generated images, offline."""

import argparse
from pathlib import Path

from cmt_dense.cli.common import print_outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work-dir", type=Path, metavar="DIR", help="by default, a new folder under work_dirs/"
    )


def run(work_dir: Path | None) -> None:
    # Imported here, so that --help need not load mmdet.
    from cmt_dense.engine.demo import SHEET_FILE, run_demo

    folder, metrics = run_demo(work_dir)
    print_outcome(folder, metrics)
    print(f"Detections on unseen images: {folder / SHEET_FILE}")
