"""Gives each command a Python function, and words its messages for whoever called it.

Messages are written once, with flags. A Python caller sees keyword arguments in their place.
"""

import dataclasses
import inspect
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import Field, fields, is_dataclass
from difflib import get_close_matches
from functools import update_wrapper
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from cmt_dense.errors import Interrupted, UserError, explain
from cmt_dense.options import commands
from cmt_dense.options.declaring import flag_name
from cmt_dense.options.values import word

_has_command_line = ContextVar("has_command_line", default=False)
_arguments = ContextVar[tuple[str, ...] | None]("arguments", default=None)
_OPTIONS = (each for each in vars(commands).values() if is_dataclass(each))
_FIELDS = {
    each.metadata["settings"].get("spelled", flag_name(each.name)): each
    for options in _OPTIONS
    for each in fields(options)
    if each.metadata
}
_NUMBER = r"-?\d+(?:\.\d+)?(?:e-?\d+)?"
_PLAIN = rf"(?:{_NUMBER}|[A-Z]+(?:\.[a-z]+)?|True|False)(?![\w'/])"  # needs no quotes in Python
_SETTING = r"[\w.]+=[\w./-]*\w"
_FLAG = re.compile(rf"(?<![^\s(])({'|'.join(_FIELDS)})(?![\w/-]|\.\w)")

Keywords = ParamSpec("Keywords")
Given = TypeVar("Given")
Returned = TypeVar("Returned")


@contextmanager
def on_command_line() -> Iterator[None]:
    token = _has_command_line.set(True)
    try:
        yield
    finally:
        _has_command_line.reset(token)


def has_command_line() -> bool:
    return _has_command_line.get()


def worded(text: str) -> str:
    """Rewrites a message's flags as keyword arguments, if the caller is Python.

    "Pass --image-size 64 48" becomes "Pass image_size=(64, 48)".

    What looks like a flag inside one of the caller's own arguments, such as a path, stays as it is.
    """
    if has_command_line():
        return text
    parts = _arguments.get() or ()
    own = [match.span() for each in parts for match in re.finditer(re.escape(each), text)]
    said = ""
    end = 0
    for match in _FLAG.finditer(text):
        if match.start() < end or any(first <= match.start() < last for first, last in own):
            continue
        argument, taken = _argument(_FIELDS[match[1]], text[match.end() :], match.start() == 0)
        said += text[end : match.start()] + argument
        end = match.end() + taken
    return said + text[end:]


@contextmanager
def wording_errors(*arguments: object) -> Iterator[None]:
    """Applies `worded` to the errors of a call with these arguments, if it is the outermost."""
    outer = _arguments.get()
    token = _arguments.set((*(outer or ()), *_flag_like_parts(arguments)))
    try:
        yield
    except (UserError, Interrupted) as error:
        if outer is None:
            error.args = (worded(str(error)),)
        raise
    finally:
        _arguments.reset(token)


def _flag_like_parts(values: Iterable[object]) -> Iterator[str]:
    """Yields the names of files and folders among `values` that hold something like a flag."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _flag_like_parts(value)
        elif isinstance(value, str | os.PathLike):
            yield from filter(_FLAG.search, Path(value).absolute().parts)


def invocation(command: str, *arguments: object, **options: object) -> str:
    """Returns a command to suggest, in shell or Python syntax. Options of None are left out."""
    words = list(map(word, arguments))
    options = {k: v for k, v in options.items() if v is not None}
    if has_command_line():
        for name, value in options.items():
            values = value if isinstance(value, list | tuple) else [] if value is True else [value]
            words += [flag_name(name), *map(word, values)]
        return shlex.join(["cmt-dense", command, *words])
    call = f"({words.pop()!r})" if command == "predict" else ""
    listed = ", ".join([*map(repr, words), *(f"{k}={_plain(v)!r}" for k, v in options.items())])
    function = {"test": "evaluate", "predict": "Predictor"}.get(command, command)
    return f"cmt_dense.{function}({listed}){call}"


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return _plain(value[0]) if len(value) == 1 else type(value)(map(_plain, value))
    return value if isinstance(value, int | float | dict) else word(value)


def _argument(option: Field[Any], rest: str, is_subject: bool) -> tuple[str, int]:
    """Returns a flag as a keyword argument, and how many characters of `rest` its value took.

    `rest` is the text that follows the flag.
    """
    name = option.name
    settings = option.metadata["settings"]
    if isinstance(option.default, bool) and "action" in settings:
        return f"{name}={not option.default}", 0
    if match := re.match(rf"(?: {_SETTING})+", rest):
        pairs = (setting.split("=") for setting in match[0].split())
        return f"{name}={{{', '.join(f'{k!r}: {_literal(v)}' for k, v in pairs)}}}", match.end()
    if settings.get("nargs") == 2 and (match := re.match(rf" ({_PLAIN}) ({_PLAIN})", rest)):
        return f"{name}=({match[1]}, {match[2]})", match.end()
    known = "|".join([*settings.get("choices", ()), "none"])
    match = re.match(r" (\S+|[~./].*?)(?=: )", rest) if is_subject else None
    if match := match or re.match(rf" ({_PLAIN}|(?:{known})(?![\w-])|\S*/\S*[\w/])", rest):
        return f"{name}={_literal(match[1])}", match.end()
    takes_true = settings.get("nargs") in ("?", "*") and not is_subject
    return f"{name}=True" if takes_true else f"`{name}`", 0


def _literal(value: str) -> str:
    return value if re.fullmatch(_PLAIN, value) else repr(value)


def takes(
    options: Callable[Keywords, Given],
) -> Callable[[Callable[[Given], Returned]], Callable[Keywords, Returned]]:
    """Makes a function of one options object callable with that class's arguments instead."""

    def decorate(work: Callable[[Given], Returned]) -> Callable[Keywords, Returned]:
        returned = inspect.signature(work).return_annotation
        signature = inspect.signature(options).replace(return_annotation=returned)

        def call(*arguments: Keywords.args, **keywords: Keywords.kwargs) -> Returned:
            for name in keywords:
                if name not in signature.parameters:
                    nearest = get_close_matches(name, signature.parameters, n=1)
                    advice = f". Did you mean {nearest[0]!r}?" if nearest else ""
                    raise TypeError(f"{work.__name__}() has no argument {name!r}{advice}")
            with wording_errors(*arguments, *keywords.values()), _explaining():
                return work(options(*arguments, **keywords))

        update_wrapper(call, work)
        types = {name: each.annotation for name, each in signature.parameters.items()}
        call.__annotations__ = types | {"return": returned}
        call.__doc__ = f"{inspect.getdoc(work)}\n\nOptions:\n{_described(options)}"
        vars(call)["__signature__"] = signature
        return call

    return decorate


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or (message := explain(error)) is None:
            raise
        raise UserError(message) from error


def _described(options: Any) -> str:
    flags = (each for each in dataclasses.fields(options) if each.metadata)
    return "\n".join(f"    {each.name}: {each.metadata['settings']['help']}" for each in flags)
