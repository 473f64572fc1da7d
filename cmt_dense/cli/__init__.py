"""The `cmt-dense` command."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence

from cmt_dense import __version__
from cmt_dense.cli import analyze, benchmark, commands, configs, predict, serve
from cmt_dense.cli.commands import with_data_apart
from cmt_dense.compat.environment import (
    has_full_install,
    require_full,
    require_opencv,
    require_torchvision,
    require_working,
)
from cmt_dense.errors import Interrupted, UserError, explain
from cmt_dense.kernels import library
from cmt_dense.options.commands import NOTHING_TO_TRAIN
from cmt_dense.options.wording import on_command_line

# For each command, the function that adds its arguments, and the one that runs it. The second
# one's docstring is the command's help.
_COMMANDS: dict[str, tuple[Callable[..., None], Callable[..., None]]] = {
    "demo": (commands.add_demo, commands.demo),
    "configs": (configs.add_arguments, configs.run),
    "check": (commands.add_check, commands.check),
    "convert": (commands.add_convert, commands.convert),
    "pretrain": (commands.add_pretrain, commands.pretrain),
    "train": (commands.add_train, commands.train),
    "test": (commands.add_test, commands.test),
    "predict": (predict.add_arguments, predict.run),
    "serve": (serve.add_arguments, serve.run),
    "review": (commands.add_review, commands.review),
    "compare": (commands.add_compare, commands.compare),
    "export": (commands.add_export, commands.export),
    "benchmark": (benchmark.add_arguments, benchmark.run),
    "analyze": (analyze.add_arguments, analyze.run),
}
_STATUS_OF_SIGPIPE = 141
_IN_SMALL_INSTALL = ("predict", "serve")  # these check what their model needs
_TRAINABLE = ("config", "data", "resume")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"{parser.prog} {__version__}")
        if has_full_install():
            print(f"On a CPU, it uses {library.chosen().description}")
        else:
            print("This is the small install, which runs ONNX files")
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
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (add_arguments, run) in _COMMANDS.items():
        add_arguments(subparsers.add_parser(name, help=run.__doc__, description=run.__doc__))
    name = "cmt-dense"
    try:
        arguments = vars(parser.parse_args(with_data_apart(sys.argv[1:] if argv is None else argv)))
        command = arguments.pop("command")
        name = f"cmt-dense {command}"
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # for names that a locale lacks
        if command == "train" and not any(map(arguments.get, _TRAINABLE)):
            raise UserError(NOTHING_TO_TRAIN)  # before the seconds that importing PyTorch takes
        if command not in _IN_SMALL_INSTALL:
            require_full("this command")
            require_opencv()
        if command not in (*_IN_SMALL_INSTALL, "check", "configs", "convert"):
            require_working()
            require_torchvision()
        with on_command_line():
            _COMMANDS[command][1](**arguments)
        print(end="", flush=True)  # so that a closed pipe shows here, and not as Python exits
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _STATUS_OF_SIGPIPE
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
