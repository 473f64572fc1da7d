"""Report on a data set: its splits, classes, object sizes and problems, with a sheet of samples."""

import argparse
from pathlib import Path
from typing import Any

from cmt_dense.errors import UserError
from cmt_dense.flags.commands import CheckOptions
from cmt_dense.flags.declaring import add_flags
from cmt_dense.writing import writing_to

_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DIR", help="what you would pass to --data")
    add_flags(parser, CheckOptions)


def run(data: Path, out: Path | None, **options: Any) -> None:
    from cmt_dense.data.checks.report import check_data

    report = check_data(CheckOptions(data, **options))
    print(report.text(_SHOWN))
    out = out or Path("work_dirs", "check", data.resolve().name)
    with writing_to(out, "Pass --out DIR"):
        out.mkdir(parents=True, exist_ok=True)
        (out / "report.txt").write_text(report.text() + "\n", encoding="utf-8")
        print(f"\nThe whole report: {out / 'report.txt'}")
        if report.sheet is not None:
            report.sheet.save(out / "samples.png")
            print(f"Samples with their labels: {out / 'samples.png'}")
    if errors := len({problem for problem in report.problems if problem.fatal}):
        raise UserError(f"{data}: has {errors} error(s), listed above")
