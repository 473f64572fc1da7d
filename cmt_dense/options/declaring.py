"""Declares options as dataclass fields, validates their values, and builds argparse flags."""

import argparse
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from cmt_dense.compat.environment import require_full, require_working
from cmt_dense.errors import UserError

StrPath = str | os.PathLike[str]


def flag(
    help: str,
    metavar: str | tuple[str, ...] | None = None,
    read: Callable[[Any], Any] | None = None,
    default: Any = None,
    **settings: Any,
) -> Any:
    """Returns a dataclass field that is also a command-line flag.

    `read` converts one value, or raises ValueError. `settings` go to argparse.
    """
    settings.update(help=help, **({"metavar": metavar} if metavar else {}))
    return field(default=default, metadata={"read": read, "settings": settings})


def switch(help: str) -> Any:
    return flag(help, default=False, action="store_true")


def same_flag(options: Any, name: str) -> Any:
    """Returns a copy of the field `name` that another options class declares."""
    (declared,) = (each for each in fields(options) if each.name == name)
    return field(default=declared.default, metadata=declared.metadata)


@dataclass(frozen=True)
class Options:
    """The base of all options classes. It validates Python values as argparse validates flags."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if value is None and each.metadata.get("settings", {}).get("required"):
                raise UserError(f"{each.name}: is required")
            if value is each.default or (value is None and isinstance(each.default, bool)):
                object.__setattr__(self, each.name, each.default)
                continue
            try:
                read = (
                    _read(value, **each.metadata)
                    if each.metadata
                    else self._argument(each.name, value)
                )
            except (TypeError, ValueError) as error:
                raise UserError(f"{each.name}={value!r}: {error}") from None
            object.__setattr__(self, each.name, read)

    def _argument(self, name: str, value: Any) -> Any:
        """Converts the value of a positional argument, which is a field without a flag."""
        return os.fspath(value)


def _read(value: Any, read: Callable[[Any], Any] | None, settings: Mapping[str, Any]) -> Any:
    count, action, choices = (settings.get(name) for name in ("nargs", "action", "choices"))
    if action is KeyValues:
        if not isinstance(value, Mapping):
            raise TypeError('must be a dict, such as {"model.backbone.with_cp": True}')
        return value
    if action:
        return bool(value)
    if count == "?" and isinstance(value, bool):
        return settings["const"] if value else None
    if count == "*" and isinstance(value, int | list) and value in (False, True, []):
        return value != 0  # the flag alone, or not at all
    if count in (2, "+", "*"):
        is_many = isinstance(value, Iterable) and not isinstance(value, str)
        items = list(value) if is_many else [value] * (2 if count == 2 else 1)
        if count == 2 and len(items) != 2:
            raise ValueError("must be a side, or (width, height)")
        if count == "+" and not items:
            raise ValueError("must not be empty")
        return [_read(item, read, {}) for item in items]
    if choices and value not in choices:
        raise ValueError(f"must be one of {choices}")
    return read(value) if read else value


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(
    parser: argparse.ArgumentParser, options: type, only: Collection[str] = (), **changes: Any
) -> None:
    for each in fields(options):
        if each.metadata and (not only or each.name in only):
            read = each.metadata["read"]
            settings = each.metadata["settings"] | changes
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
        require_full("--cfg-options")
        require_working()
        from mmengine.config import DictAction

        DictAction(self.option_strings, self.dest)(*args, **options)
