"""Report on a data set: its splits, classes, object sizes and problems, with a sheet of samples."""

import argparse
from pathlib import Path
from typing import Any

from cmt_dense.errors import UserError
from cmt_dense.options.commands import CheckOptions
from cmt_dense.options.declaring import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", type=Path, nargs="+", metavar="DIR", help="what you would pass to --data"
    )
    add_flags(parser, CheckOptions)


def run(data: list[Path], out: Path | None, **options: Any) -> None:
    from cmt_dense.data.checks.report import JSON_FILE, REPORT_FILE, SHEET_FILE, check

    out = out or Path("work_dirs", "check", data[0].resolve().name)
    report = check(data, out=out, **options)
    print(f"{report}\n\nThe whole report: {out / REPORT_FILE}, and {JSON_FILE} beside it")
    if report.sheet is not None:
        print(f"Samples with their labels: {out / SHEET_FILE}")
    if report.errors:
        raise UserError(
            f"{' + '.join(map(str, data))}: has {len(report.errors)} error(s), listed above"
        )
