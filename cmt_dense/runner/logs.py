"""Sends a run's details to its log file, and only what its user must see to the console."""

import logging
import re
from contextlib import suppress

from cmt_dense.console import say

# Kept off the console even under --verbose: these would bury the rest in over a thousand lines.
_NOISE = re.compile(
    r"Config:\n|\n-+\nSystem environment|Hooks will be executed|paramwise_options|Exp name:"
    r'|Distributed training is not used|"FileClient" will|"HardDiskBackend" is'
    r"|\S+ is skipped since its requires_grad=False"  # once for each tensor of a frozen stage
    r"|\S+ is duplicate. It is skipped"  # once for each layer that a head's levels share
    r"|The prefix is not set in metric|`save_param_scheduler` is True"
    # The metric has just logged these as tables.
    r"|(Epoch|Iter)\((val|test)\).* (coco/bbox_AR@1:|IoU/|accuracy/class/)"
)


def prepare_handlers(logger: logging.Logger, is_quiet: bool) -> None:
    for handler in list(logger.handlers):
        if isinstance(handler, logging.FileHandler):
            # On a full disk, each line would print a traceback. The next save reports it.
            vars(handler)["handleError"] = lambda record: None
            continue
        if is_quiet:
            logger.removeHandler(handler)
            logger.addHandler(handler := _Console(max(handler.level, logging.WARNING)))
        handler.addFilter(lambda record: not _NOISE.match(record.getMessage()))


def close_files(logger: logging.Logger) -> None:
    """Closes the logger's files, or a later command would write into this run's log.

    mmengine keeps the logger as the current one after the run has ended.
    """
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
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            say(prefix + record.getMessage().strip())
