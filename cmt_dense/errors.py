"""The error for a user's mistake."""


class UserError(ValueError):
    """Bad input. The message names the file or option, the cause and, if known, the remedy.

    The command line prints it without a traceback and exits with status 2.
    """
