"""Compare CMT's speed and memory with its naive form and its peers."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cmt_dense.analysis import benchmark
from cmt_dense.cli.common import add_image_size, positive_int
from cmt_dense.errors import UserError
from cmt_dense.models import VARIANTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = benchmark.Settings()
    parser.add_argument("--arch", choices=list(VARIANTS), default=defaults.arch)
    add_image_size(parser, default=defaults.image_size, help="by default, 1344 800")
    parser.add_argument("--batch-size", type=positive_int, default=defaults.batch_size, metavar="N")
    parser.add_argument("--mode", choices=["inference", "train"], default=defaults.mode)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=defaults.device)
    parser.add_argument("--amp", choices=["fp16", "bf16"], help="by default, float32")
    parser.add_argument("--threads", type=positive_int, default=defaults.threads, metavar="N")
    parser.add_argument("--repeats", type=positive_int, default=defaults.repeats, metavar="N")
    parser.add_argument(
        "--against",
        nargs="*",
        choices=benchmark.RIVALS,
        default=["naive", "pvtv2-b2"],
        help="by default, naive and pvtv2-b2",
    )
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="also write the figures here")


def run(against: list[str], out: Path | None, **options: Any) -> None:
    if out is not None and (out.is_dir() or not out.parent.is_dir()):
        raise UserError(f"--out {out}: not a file in an existing folder")
    settings = benchmark.Settings(**options)
    print(benchmark.describe(settings), flush=True)
    results = benchmark.compare(settings, against)
    print(benchmark.table(results))
    if out is not None:
        document = {"settings": asdict(settings), "results": [asdict(row) for row in results]}
        out.write_text(json.dumps(document, indent=2) + "\n")
