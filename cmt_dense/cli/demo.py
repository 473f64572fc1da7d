"""Train, evaluate and draw a small model on generated images, offline."""

import argparse
from pathlib import Path

from cmt_dense.options.commands import DeviceOptions
from cmt_dense.options.declaring import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--task",
        choices=["detection", "instance", "semantic"],
        default="detection",
        help="boxes, a mask for each object, or a label for each pixel",
    )
    parser.add_argument(
        "--work-dir", type=Path, metavar="DIR", help="by default, a new folder under work_dirs/"
    )
    add_flags(parser, DeviceOptions)


def run(work_dir: Path | None, task: str, device: str | None) -> None:
    # Imported here, so that --help need not load mmdet.
    from cmt_dense.demo import DEMOS, run_demo

    run = run_demo(work_dir, task, device)
    print(f"Predictions on unseen images: {run.work_dir / DEMOS[task].sheet}")
