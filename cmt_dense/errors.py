"""The ways that a command ends early without a traceback."""


class UserError(ValueError):
    """Bad input. The message names the file or option, the cause and, if known, the remedy.

    The command line prints it without a traceback and exits with status 2.
    """


class Interrupted(KeyboardInterrupt):
    """A signal stopped a training, which saved its state first. The message says how to go on."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal
