"""Declares an option as a field of a dataclass, from which its flag follows."""

import argparse
import os
from collections.abc import Callable, Collection
from dataclasses import field, fields
from typing import Any

from cmt_dense.compat.environment import require_working

StrPath = str | os.PathLike[str]


def flag(
    help: str,
    metavar: str | tuple[str, ...] | None = None,
    read: Callable[[Any], Any] | None = None,
    default: Any = None,
    **settings: Any,
) -> Any:
    """`read` converts one value, or raises ValueError. `settings` are those of argparse."""
    settings.update(help=help, **({"metavar": metavar} if metavar else {}))
    return field(default=default, metadata={"read": read, "settings": settings})


def switch(help: str) -> Any:
    return flag(help, default=False, action="store_true")


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(
    parser: argparse.ArgumentParser, options: type, only: Collection[str] = (), **changes: Any
) -> None:
    for each in fields(options):
        if each.metadata and (not only or each.name in only):
            read, settings = each.metadata["read"], each.metadata["settings"] | changes
            settings |= {"type": for_argparse(read)} if read else {}
            name = settings.pop("spelled", flag_name(each.name))
            parser.add_argument(name, dest=each.name, default=each.default, **settings)


def for_argparse(read: Callable[[Any], Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None

    return convert


class KeyValues(argparse.Action):
    """mmengine's DictAction, imported only once the flag is given."""

    def __call__(self, *args: Any, **options: Any) -> None:
        require_working()
        from mmengine.config import DictAction

        DictAction(self.option_strings, self.dest)(*args, **options)
