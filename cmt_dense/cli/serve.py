"""The `serve` command."""

import argparse
from dataclasses import fields
from importlib.util import find_spec
from typing import Any

from cmt_dense.cli.commands import MODEL_HELP
from cmt_dense.errors import UserError
from cmt_dense.options.commands import PredictorOptions, ServeOptions
from cmt_dense.options.declaring import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    add_flags(parser, ServeOptions)
    add_flags(parser, PredictorOptions)


def run(model: str, **options: Any) -> None:
    """Answer HTTP requests with a trained model."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "python_multipart"))):
        raise UserError(
            "this needs the `serve` extra. Install it with: "
            "pip install fastapi uvicorn python-multipart"
        )
    from cmt_dense.serving.server import serve

    own = ServeOptions(**{each.name: options.pop(each.name) for each in fields(ServeOptions)})
    serve(model, own, options)
