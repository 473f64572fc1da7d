"""Write one or more data sets again, merged and mended, as COCO, YOLO, VOC or masks."""

import argparse
from pathlib import Path
from typing import Any

from cmt_dense.options.commands import ConvertOptions
from cmt_dense.options.declaring import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", type=Path, nargs="+", metavar="DIR", help="what you would pass to --data"
    )
    add_flags(parser, ConvertOptions)


def run(**options: Any) -> None:
    from cmt_dense.data.convert import convert

    print(convert(**options))
