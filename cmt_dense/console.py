"""What a command shows while it works: on a terminal, in a notebook, or in a file."""

import math
import sys
from typing import Any

from tqdm import tqdm

from cmt_dense.flags.wording import worded

_SECONDS_BETWEEN_LINES = 30  # where a bar cannot be redrawn
_LINE = "{desc}: {percentage:.0f}%, {n_fmt} of {total_fmt} {unit}s, {remaining} left{postfix}"
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"


def say(text: str) -> None:
    """Above any progress bar."""
    tqdm.write(worded(text), sys.stdout)
    sys.stdout.flush()


def warn(message: str) -> None:
    """For a command that has no log, or none yet."""
    tqdm.write(f"cmt-dense: warning: {worded(message)}", sys.stderr)


def progress(title: str, total: int, unit: str, delay: float = 0, **options: Any) -> tqdm:
    """A bar that goes once it is closed. `options` are tqdm's. A file gets a line now and then."""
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
