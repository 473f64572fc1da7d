"""The `benchmark` command."""

import argparse
import json
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

from cmt_dense.analysis.speed.settings import PEERS, RIVALS, Settings
from cmt_dense.errors import UserError
from cmt_dense.files import OutputFolder, writing_to
from cmt_dense.options.commands import ConfigOptions
from cmt_dense.options.declaring import add_flags

_SIZES = [[512, 512], [1344, 800]]
_MODES = ["inference", "train"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Settings)
    sizes = "may be repeated; by default, 512 512 and 1344 800"
    add_flags(parser, ConfigOptions, ["image_size"], action="append", help=sizes)
    parser.add_argument(
        "--mode", nargs="+", choices=_MODES, default=_MODES, help="by default, both"
    )
    parser.add_argument(
        "--against",
        nargs="*",
        choices=list(RIVALS),
        default=["naive", "with-cp", *PEERS],
        metavar="MODEL",
        help=f"of {', '.join(RIVALS)}; by default, naive, with-cp and the three peers",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("work_dirs", "benchmark.json"),
        metavar="FILE.json",
        help="every timing, with a plot beside it; by default, work_dirs/benchmark.json",
    )


def run(
    against: list[str],
    out: Path,
    mode: list[str],
    image_size: list[list[int]] | None,
    **options: Any,
) -> None:
    """Compare CMT's speed and memory with its naive form and its peers."""
    from cmt_dense.analysis.speed import benchmark
    from cmt_dense.viz.plots import plot_benchmark

    plot = out.with_name(f"{out.stem}.png")
    if out.is_dir() or out == plot:
        raise UserError(f"--out {out}: must name a JSON file")
    output = OutputFolder(out.parent)
    output.require_replaceable(out.name, plot.name)
    with writing_to(f"--out {out}"):
        out.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    cases = {}
    for kind, (width, height) in product(mode, image_size or _SIZES):
        settings = Settings(mode=kind, image_size=(width, height), **options)
        print(description := benchmark.describe(settings), flush=True)
        results = benchmark.compare(settings, against)
        print(benchmark.table(results), flush=True)
        case = {"mode": kind, "image_size": [width, height], "description": description}
        rows += [{**case, **asdict(result)} for result in results]
        cases[f"{kind}, {height}×{width}"] = [
            (r.model, r.seconds, r.extra_megabytes) for r in results
        ]
        # After each case, since a later one may not fit in memory.
        output.write(out.name, json.dumps({"settings": options, "results": rows}, indent=2) + "\n")
        with output.writing(plot.name) as path:
            plot_benchmark(cases).save(path)
    print(f"Wrote {out} and {plot}")
