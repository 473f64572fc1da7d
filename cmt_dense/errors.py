"""The errors that a user sees, and plain messages for other libraries' exceptions."""

import errno
import inspect
import re
from difflib import get_close_matches
from traceback import walk_tb
from typing import Any

_UNUSABLE_PATH = {
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.ENAMETOOLONG,
    errno.ELOOP,
}
# How PyTorch, oneDNN, C++ and OpenCV report a lack of memory.
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|Cannot allocate memory|not enough memory"
    r"|could not create a primitive$|bad_alloc|Insufficient memory"
)


class UserError(ValueError):
    """Bad input. The message names the file or option, the cause and, if known, the remedy.

    The command line prints it without a traceback and exits with status 2.
    """


class Interrupted(KeyboardInterrupt):
    """A signal stopped a training, which saved its state first. The message says how to go on."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def explain(error: BaseException) -> str | None:
    """Returns a plain message for a known error, or None if it should keep its traceback."""
    if is_out_of_memory(error):
        return f"there is not enough memory. Try a smaller --image-size ({first_line(error)})"
    if isinstance(error, OSError) and error.errno in _UNUSABLE_PATH:
        return f"{error.filename or 'a file'}: cannot be used ({error.strerror})"
    if isinstance(error, RuntimeError) and "selected index k out of range" in str(error):
        return (
            "an image has fewer positions than the model picks from it, as DINO does for each of "
            "its queries. Pass a larger --image-size, or train with a lower model.num_queries"
        )
    if isinstance(error, RuntimeError) and re.match(r"DataLoader worker.*signal", str(error)):
        return (
            "a data worker was killed, most likely for lack of memory or of shared memory. Try "
            f"--workers 0 ({first_line(error)})"
        )
    if isinstance(error, ImportError) and "pip install sklearn" in str(error):  # PAA's and LAD's
        return "this head needs scikit-learn. Install it with: pip install scikit-learn"
    return _explain_setting(error)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(first_line(error)))


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _explain_setting(error: BaseException) -> str | None:
    """Returns a message for an error raised while mmengine built a part of the config, or None."""
    builders = [
        frame
        for frame, _ in walk_tb(error.__traceback__)
        if frame.f_code.co_name.startswith("build_")
        and frame.f_globals.get("__name__", "").startswith(("mmengine.", "cmt_dense.runner.runner"))
    ]
    if not builders:
        return None
    built = builders[-1].f_locals.get("obj_cls")
    part = getattr(built, "__name__", None) or builders[-1].f_code.co_name.removeprefix("build_")
    if stray := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
        nearest = get_close_matches(stray[1], _settings_of(built), n=1)
        advice = f". The nearest is {nearest[0]}" if nearest else ""
        return f"the config's {part} has no setting {stray[1]}{advice}"
    if unknown := re.search(r"[\w./]+ is not in the \S+ registry", str(error)):
        return f"the config's type {unknown[0]}"
    return (
        f"the config's {part} cannot be built: {type(error).__name__}: {first_line(error)}. "
        "CMT_DENSE_TRACEBACK=1 shows where"
    )


def _settings_of(built: Any) -> list[str]:
    constructors = (vars(base).get("__init__") for base in getattr(built, "__mro__", ()))
    functions = filter(inspect.isfunction, constructors)
    return [name for function in functions for name in inspect.signature(function).parameters]


class MissingOperatorError(UserError, NotImplementedError):
    def __str__(self) -> str:
        if "cmt-dense supplies" in self.args[0]:  # mmengine raises it anew, with its own message
            return self.args[0][self.args[0].index("the mmcv operator") :]
        return (
            f"the mmcv operator {self.args[0]!r} is not among those that cmt-dense supplies. "
            "It needs a compiled mmcv 2.1.0 in place of mmcv-lite: see "
            "https://mmcv.readthedocs.io/en/latest/get_started/build.html, and then install "
            "cmt-dense with `pip install --no-deps`."
        )
