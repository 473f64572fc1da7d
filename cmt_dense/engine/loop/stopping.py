"""Turns Ctrl-C and SIGTERM into a request to stop, which the loop meets between two steps."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class StopRequest:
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
        """For a stretch in which nothing can be lost: a signal calls `stop` without waiting."""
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
