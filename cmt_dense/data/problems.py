"""The problems that a data set can have, and how they are reported."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from cmt_dense.errors import UserError
from cmt_dense.options.wording import invocation

UNREADABLE = "Files that cannot be read"
MISSING = "Missing images"
_EXAMPLES = 3


class Problem(NamedTuple):
    """One thing that is wrong with a data set. A fatal one stops `train` and `test`."""

    kind: str  # a plural heading, shared by all problems of one cause
    message: str  # begins with the file
    fatal: bool = False
    image: str | None = None  # the `file_name` that an annotation's problem belongs to


def by_kind(problems: Iterable[Problem]) -> list[list[Problem]]:
    """Groups problems by kind, the fatal ones first. A repeated problem is kept once."""
    groups = defaultdict(list)
    for problem in sorted(dict.fromkeys(problems), key=lambda problem: not problem.fatal):
        groups[problem.kind].append(problem)
    return list(groups.values())


def summarise(problems: Iterable[Problem], examples: int | None = _EXAMPLES) -> str:
    """Returns a text with each kind of problem, its count, and its first few `examples`."""
    lines = []
    for group in by_kind(problems):
        shown = group[:examples]
        lines.append(f"{group[0].kind} ({len(group)}):")
        lines += [f"  {printable(problem.message)}" for problem in shown]
        if len(shown) < len(group):
            lines.append(f"  … and {len(group) - len(shown)} more")
    return "\n".join(lines)


def require_none_fatal(problems: Iterable[Problem]) -> None:
    fatal = list(dict.fromkeys(problem for problem in problems if problem.fatal))
    if len(fatal) == 1:
        raise UserError(printable(fatal[0].message))
    if fatal:
        command = invocation("check", "DIR")
        raise UserError(
            f"the data has {len(fatal)} faults, which `{command}` lists in full.\n"
            + summarise(fatal)
        )


def printable(text: str) -> str:
    """Escapes control characters, since names from users' files are printed to a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
