"""Gives a command's function the keywords of its options, for Python and for type checkers."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import update_wrapper
from typing import Any, ParamSpec, TypeVar

from cmt_dense.errors import UserError
from cmt_dense.failures import explain
from cmt_dense.flags.wording import wording_errors

Keywords = ParamSpec("Keywords")
Given = TypeVar("Given")
Returned = TypeVar("Returned")


def takes(
    options: Callable[Keywords, Given],
) -> Callable[[Callable[[Given], Returned]], Callable[Keywords, Returned]]:
    def decorate(work: Callable[[Given], Returned]) -> Callable[Keywords, Returned]:
        returned = inspect.signature(work).return_annotation
        signature = inspect.signature(options).replace(return_annotation=returned)

        def call(*arguments: Keywords.args, **keywords: Keywords.kwargs) -> Returned:
            for name in keywords.keys() - signature.parameters.keys():
                nearest = get_close_matches(name, signature.parameters, n=1)
                advice = f". Did you mean {nearest[0]!r}?" if nearest else ""
                raise TypeError(f"{work.__name__}() has no argument {name!r}{advice}")
            with wording_errors(), _explaining():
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
