"""Sends a run's details to its log file, and only what its user must see to the console."""

import logging
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from cmt_dense.console import say

FILE_ONLY = {"is_file_only": True}  # the `extra` of a warning that the console gets another way

# Well over a thousand lines that would bury the rest, even under --verbose.
_IDLE = re.compile(
    r"Config:\n|\n-+\nSystem environment|Hooks will be executed|paramwise_options|Exp name:"
    r'|Distributed training is not used|"FileClient" will|"HardDiskBackend" is'
    r"|The prefix is not set in metric|`save_param_scheduler` is True"
    # The metric has just logged these as tables.
    r"|(Epoch|Iter)\((val|test)\).* (coco/bbox_AR@1:|IoU/|accuracy/class/)"
)
_LIBRARIES = (
    "mmengine",
    "mmcv",
    "mmdet",
    "mmseg",
    "mmpretrain",
    "torch",
    "torchvision",
    "numpy",
    "pycocotools",
    "matplotlib",
    "scipy",
    "onnx",
    "onnxruntime",
)
_ACTIONABLE = re.compile(r"worker processes in total|CUDA capability|CUDA initialization|NVIDIA")


def prepare_handlers(logger: logging.Logger, is_quiet: bool) -> None:
    for handler in list(logger.handlers):
        if isinstance(handler, logging.FileHandler):
            # On a full disk, each line would print a traceback. The next save reports it.
            vars(handler)["handleError"] = lambda record: None
            continue
        if is_quiet:
            logger.removeHandler(handler)
            logger.addHandler(handler := _Console(max(handler.level, logging.WARNING)))
        handler.addFilter(lambda record: not _IDLE.match(record.getMessage()))


def close_files(logger: logging.Logger) -> None:
    """mmengine keeps it as the current logger, and a later command would write into this run."""
    for handler in list(logger.handlers):
        if isinstance(handler, logging.FileHandler):
            logger.removeHandler(handler)
            with suppress(OSError):  # a full disk
                handler.close()


def show_on_console(logger: logging.Logger, level: int) -> None:
    for handler in logger.handlers:
        if isinstance(handler, _Console):
            handler.setLevel(level)


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "is_file_only", False):
            say("Warning: " * (record.levelno >= logging.WARNING) + record.getMessage().strip())


class LibraryWarnings:
    """While entered, it keeps other libraries' Python warnings off the console, for a log."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._keep: Callable[[str], None] = self._held.append

    def __enter__(self) -> Self:
        self._show, warnings.showwarning = warnings.showwarning, self._sort
        return self

    def __exit__(self, *error: object) -> None:
        warnings.showwarning = self._show

    def send_to(self, logger: logging.Logger) -> None:
        self._keep = partial(logger.warning, extra=FILE_ONLY)
        for text in self._held:
            self._keep(text)

    def _sort(
        self, message: Any, category: Any, filename: str, lineno: int, *rest: Any, **more: Any
    ) -> None:
        folders = (sys.modules[name].__path__[0] for name in _LIBRARIES if name in sys.modules)
        if any(map(Path(filename).is_relative_to, folders)) and not _ACTIONABLE.search(
            str(message)
        ):
            self._keep(f"{filename}:{lineno}: {category.__name__}: {message}")
        else:
            self._show(message, category, filename, lineno, *rest, **more)
