"""Decides whether two names of files, classes or splits mean the same."""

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
_FILLERS = {
    *("image", "images", "img", "imgs", "label", "labels", "annotation", "annotations", "bbox"),
    *("instances", "data", "set", "split", "dev", "coco", "voc", "yolo", "json", "xml", "csv"),
}


def folded(name: str) -> str:
    """Normalises case and Unicode, so that names match as they would on Windows or macOS."""
    return unicodedata.normalize("NFC", name).casefold()


def class_name(name: object) -> str:
    """Normalises whitespace and Unicode, so that splits and files agree on a class's name."""
    return " ".join(unicodedata.normalize("NFC", str(name)).split())


def match_class(name: str, known: Collection[str]) -> str | None:
    """Returns `name` if it is in `known`, or else its only case-insensitive match, or None."""
    if name in known:
        return name
    alike = [each for each in known if folded(class_name(each)) == folded(class_name(name))]
    return alike[0] if len(alike) == 1 else None


def is_respelling(first: str, second: str) -> bool:
    """Whether two names differ in the case of a word. Single letters, as in OCR, are not words."""
    pairs = zip(*(re.split(r"[\W_]+", name) for name in (first, second)), strict=False)
    return folded(first) == folded(second) and any(a != b and len(a) > 1 for a, b in pairs)


def common_spellings(lists: Iterable[Sequence[str]]) -> dict[str, str]:
    """Maps each class name to its first spelling in `lists`, ignoring case.

    If one list has two names that differ only in case, such as "a" and "A", none is changed.
    """
    lists = list(lists)
    spellings = {}
    first = dict[str, str]()
    keeps_case = any(len({*map(folded, names)}) < len({*names}) for names in lists)
    for name in (name for names in lists for name in names):
        spellings[name] = name if keeps_case else first.setdefault(folded(name), name)
    return spellings


def split_named_in(text: str) -> str | None:
    """Returns the split named in `text` ("val" for "instances_valid2017"), if exactly one is."""
    words = set(re.findall("[a-z]+", text.lower()))
    named = [split for split, names in SPLIT_NAMES.items() if words.intersection(names)]
    return named[0] if len(named) == 1 else None


def is_only_split(name: str) -> bool:
    """Whether a name says nothing but its split, as "val2017" does and "blood_test" does not."""
    stem = name.rpartition(".")[0]
    words = set(re.findall("[a-z]+", (stem if split_named_in(stem) else name).lower()))
    return len(words - _FILLERS) == 1


def split_called(name: str) -> str | None:
    """Returns the split if the whole of `name` is one of its names, such as "valid"."""
    return next((split for split, names in SPLIT_NAMES.items() if name.lower() in names), None)


def object_classes(mask_classes: Sequence[str]) -> list[str]:
    """Returns the classes of masks without the background, whose regions are not objects."""
    return [name for name in mask_classes if folded(name) not in (BACKGROUND, "0", "#000000")]
