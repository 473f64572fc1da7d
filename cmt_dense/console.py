"""Console output (messages, progress bars and warnings), and the handling of stop signals."""

import logging
import math
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from cmt_dense.options.wording import worded

FILE_ONLY = {"is_file_only": True}  # pass as `extra` to keep a log record off the console

_SECONDS_BETWEEN_LINES = 30  # where a bar cannot be redrawn
_LINE = "{desc}: {percentage:.0f}%, {n_fmt} of {total_fmt} {unit}s, {remaining} left{postfix}"
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"


def say(text: str) -> None:
    """Prints a message above any progress bar."""
    tqdm.write(worded(text), sys.stdout)
    sys.stdout.flush()


def warn(message: str) -> None:
    """Prints a warning to stderr, for a command that has no log, or none yet."""
    tqdm.write(f"cmt-dense: warning: {worded(message)}", sys.stderr)


def progress(title: str, total: int, unit: str, delay: float = 0, **options: Any) -> tqdm:
    """Returns a progress bar that disappears when it is closed. `options` go to tqdm.

    If stderr is not a terminal, it prints a line now and then instead.
    """
    options |= {"desc": title, "total": total, "unit": unit, "leave": False, "miniters": 0}
    if type(sys.stdout).__module__.startswith("ipykernel"):  # which paints stderr red
        return tqdm(file=sys.stdout, bar_format=_BAR, delay=delay, position=0, **options)
    if sys.stderr is not None and sys.stderr.isatty():
        return tqdm(file=sys.stderr, bar_format=_BAR, delay=delay, dynamic_ncols=True, **options)
    gap = _SECONDS_BETWEEN_LINES
    options |= {"delay": gap, "mininterval": gap, "maxinterval": math.inf, "position": 0}
    return tqdm(file=_Lines(), bar_format=_LINE, **options)


class _Lines:
    def write(self, text: str) -> None:
        if text := text.strip():
            print(text, file=sys.stderr, flush=True)


class StopRequest:
    """Records a SIGINT or SIGTERM, so that the work can stop at a safe point."""

    def __init__(self) -> None:
        self.signal = 0
        self._at_once: Callable[[], None] | None = None
        self._process = os.getpid()

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Python lets only its main thread handle signals.
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def at_once(self, stop: Callable[[], None]) -> Iterator[None]:
        """Makes a signal call `stop` immediately, inside a block where no work can be lost."""
        self._at_once = stop
        try:
            if self.signal:
                stop()
            yield
        finally:
            self._at_once = None

    def _handle(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:  # a forked data worker, which its loader will stop
            return
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
        if number == signal.SIGTERM and hasattr(signal, "SIGCHLD"):
            # Schedulers signal the data workers too, and PyTorch would raise as they die.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if self._at_once is not None:
            self._at_once()
        elif number == signal.SIGINT:
            # Not print, which may be what the signal interrupted.
            notice = b"\nSaving after this step. Ctrl-C again quits without saving.\n"
            os.write(2, notice)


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


class LibraryWarnings:
    """A context that keeps other libraries' Python warnings off the console, and for the log."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._keep: Callable[[str], None] = self._held.append

    def __enter__(self) -> Self:
        self._show = warnings.showwarning
        warnings.showwarning = self._route
        return self

    def __exit__(self, *error: object) -> None:
        warnings.showwarning = self._show

    def send_to(self, logger: logging.Logger) -> None:
        self._keep = partial(logger.warning, extra=FILE_ONLY)
        for text in self._held:
            self._keep(text)

    def _route(
        self, message: Any, category: Any, filename: str, lineno: int, *rest: Any, **more: Any
    ) -> None:
        folders = (sys.modules[name].__path__[0] for name in _LIBRARIES if name in sys.modules)
        if any(map(Path(filename).is_relative_to, folders)) and not _ACTIONABLE.search(
            str(message)
        ):
            self._keep(f"{filename}:{lineno}: {category.__name__}: {message}")
        else:
            self._show(message, category, filename, lineno, *rest, **more)
