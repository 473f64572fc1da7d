"""The `cmt-dense` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from cmt_dense import __version__
from cmt_dense.cli import (
    analyze,
    benchmark,
    check,
    compare,
    convert,
    demo,
    export,
    predict,
    pretrain,
    review,
    test,
    train,
)
from cmt_dense.cli.common import with_data_apart
from cmt_dense.compat.environment import require_opencv, require_torchvision, require_working
from cmt_dense.errors import Interrupted, UserError, explain
from cmt_dense.kernels import library
from cmt_dense.options.wording import on_command_line

_COMMANDS = {
    "demo": demo,
    "check": check,
    "convert": convert,
    "pretrain": pretrain,
    "train": train,
    "test": test,
    "predict": predict,
    "review": review,
    "compare": compare,
    "export": export,
    "benchmark": benchmark,
    "analyze": analyze,
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"{parser.prog} {__version__}\nOn a CPU, it uses {library.chosen().description}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cmt-dense", description="CMT on OpenMMLab.")
    parser.add_argument(
        "--version",
        action=_Version,
        nargs=0,
        default=argparse.SUPPRESS,
        help="also says which kernels run",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
    name = "cmt-dense"
    try:
        arguments = vars(parser.parse_args(with_data_apart(sys.argv[1:] if argv is None else argv)))
        module = _COMMANDS[command_name := arguments.pop("command")]
        name = f"cmt-dense {command_name}"
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # for names that a locale lacks
        require_opencv()
        if module not in (check, convert):
            require_working()
            require_torchvision()
        with on_command_line():
            module.run(**arguments)
    except Exception as error:
        message = str(error) if isinstance(error, UserError) else explain(error)
        if message is None or os.environ.get("CMT_DENSE_TRACEBACK"):
            raise
        print(f"{name}: error: {message}", file=sys.stderr)
        return 2
    except Interrupted as stop:
        print(f"{name}: {stop}", file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print(f"{name}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0
