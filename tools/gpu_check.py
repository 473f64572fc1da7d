#!/usr/bin/env python
"""Checks cmt-dense on this machine's GPU, with no data and no network, and writes one report."""

import argparse
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def main() -> int:
    sys.path.insert(0, str(CHECKOUT))
    from cmt_dense.analysis.gpu_check.report import check
    from cmt_dense.options.declaring import for_argparse
    from cmt_dense.options.values import duration

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries it at a small size"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("work_dirs", "gpu_check.md"),
        metavar="FILE",
        help="by default, work_dirs/gpu_check.md",
    )
    parser.add_argument(
        "--max-time",
        type=for_argparse(duration),
        default=570,
        metavar="TIME",
        help="by default, 9m30s",
    )
    options = parser.parse_args()
    try:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.open("a").close()
    except OSError as error:
        parser.error(f"--out {options.out}: cannot write there ({error.strerror})")
    has_passed = check(options.device, options.out, options.max_time, CHECKOUT)
    print(f"The report is {options.out}")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
