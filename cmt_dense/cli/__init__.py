"""The `cmt-dense` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import io
import signal
import sys
from collections.abc import Sequence

from cmt_dense import __version__
from cmt_dense.cli import analyze, benchmark, check, demo, export, predict, test, train
from cmt_dense.errors import Interrupted, UserError

_COMMANDS = {
    "demo": demo,
    "check": check,
    "train": train,
    "test": test,
    "predict": predict,
    "export": export,
    "benchmark": benchmark,
    "analyze": analyze,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cmt-dense", description="CMT on OpenMMLab.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
    arguments = vars(parser.parse_args(argv))
    name = arguments.pop("command")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for class names that a locale lacks
    try:
        _COMMANDS[name].run(**arguments)
    except UserError as error:
        print(f"cmt-dense {name}: error: {error}", file=sys.stderr)
        return 2
    except Interrupted as stop:
        print(f"cmt-dense {name}: {stop}", file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print(f"cmt-dense {name}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0
