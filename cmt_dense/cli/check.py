"""Report on a data set: its splits, classes, object sizes and problems, with a sheet of samples."""

import argparse
from pathlib import Path
from typing import Any

from cmt_dense.cli.common import add_holdout_arguments, add_mask_arguments
from cmt_dense.errors import UserError

_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DIR", help="what you would pass to --data")
    parser.add_argument(
        "--task",
        choices=["objects", "masks", "classes"],
        help="for a folder that could be read in more than one way",
    )
    add_mask_arguments(parser)
    add_holdout_arguments(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="by default, work_dirs/check/<name of DIR>"
    )


def run(
    data: Path, out: Path | None, split_seed: int | None, val_share: float | None, **options: Any
) -> None:
    # Imported here, so that --help need not load mmseg.
    from cmt_dense.data.choice import HoldoutOptions
    from cmt_dense.data.report import check_data

    report = check_data(data, holdout=HoldoutOptions(split_seed, val_share), **options)
    print(report.text(_SHOWN))
    out = out or Path("work_dirs", "check", data.resolve().name)
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / "report.txt").write_text(report.text() + "\n", encoding="utf-8")
        print(f"\nThe whole report: {out / 'report.txt'}")
        if report.sheet is not None:
            report.sheet.save(out / "samples.png")
            print(f"Samples with their labels: {out / 'samples.png'}")
    except OSError as error:
        raise UserError(f"{out}: cannot write there ({error.strerror}). Pass --out DIR") from error
    if errors := len({problem for problem in report.problems if problem.fatal}):
        raise UserError(f"{data}: has {errors} error(s), listed above")
