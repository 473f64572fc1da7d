"""The ways that a command ends early without a traceback, or warns before it has a log."""

import sys


def warn(message: str) -> None:
    """Not through mmengine's current logger, which may still be writing into an earlier run."""
    print(f"cmt-dense: warning: {message}", file=sys.stderr, flush=True)


class UserError(ValueError):
    """Bad input. The message names the file or option, the cause and, if known, the remedy.

    The command line prints it without a traceback and exits with status 2.
    """


class Interrupted(KeyboardInterrupt):
    """A signal stopped a training, which saved its state first. The message says how to go on."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal
