"""When two names of files, classes or splits mean the same."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

WHOLE = "all"  # the one split of an export that has none
BACKGROUND = "background"
SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "validation", "valid"),
    "test": ("test", "testing"),
}


def folded(name: str) -> str:
    """One spelling for names that Windows or macOS would take as the same."""
    return unicodedata.normalize("NFC", name).casefold()


def class_name(name: object) -> str:
    """One spelling for names that look the same, so that splits and files agree on a class."""
    return " ".join(unicodedata.normalize("NFC", str(name)).split())


def match_class(name: str, known: Collection[str]) -> str | None:
    """The one of `known` that is `name`, or else that alone differs from it only in case."""
    if name in known:
        return name
    alike = [each for each in known if folded(class_name(each)) == folded(class_name(name))]
    return alike[0] if len(alike) == 1 else None


def common_spellings(lists: Iterable[Sequence[str]]) -> dict[str, str]:
    """Each class's first spelling. Case counts only where one list has, say, both "a" and "A"."""
    lists = list(lists)
    spellings = {}
    first = dict[str, str]()
    keeps_case = any(len({*map(folded, names)}) < len({*names}) for names in lists)
    for name in (name for names in lists for name in names):
        spellings[name] = name if keeps_case else first.setdefault(folded(name), name)
    return spellings


def split_named_in(text: str) -> str | None:
    """Gives "val" for "instances_valid2017", and None if the words name no split, or several."""
    words = set(re.findall("[a-z]+", text.lower()))
    named = [split for split, names in SPLIT_NAMES.items() if words.intersection(names)]
    return named[0] if len(named) == 1 else None


def split_called(name: str) -> str | None:
    """As `split_named_in`, for a name that says nothing else."""
    return next((split for split, names in SPLIT_NAMES.items() if name.lower() in names), None)


def split_of_path(parts: Sequence[str]) -> str:
    """The deepest part that names a split decides."""
    return next(filter(None, map(split_named_in, reversed(parts))), WHOLE)


def object_classes(mask_classes: Sequence[str]) -> list[str]:
    """Leaves out a mask's background, whose regions are no objects."""
    return [name for name in mask_classes if folded(name) not in (BACKGROUND, "0", "#000000")]
