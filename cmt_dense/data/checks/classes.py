"""Checks and describes images that each have a class."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, zip_longest

from PIL import ImageOps

from cmt_dense.data.checks.description import TILE, Description, Samples, photo, sheet_of, shuffled
from cmt_dense.data.checks.images import leaks
from cmt_dense.data.checks.scans import scan_images
from cmt_dense.data.formats.class_folders import Example, in_label_order
from cmt_dense.data.names import common_spellings
from cmt_dense.data.problems import Problem, printable
from cmt_dense.data.split import ListedSplit
from cmt_dense.errors import UserError
from cmt_dense.media.pixels import PixelRule
from cmt_dense.viz.tables import table

_UNSEEN = ("Classes with no image in train, which cannot be learned", "Classes that train lacks")


def check_classes(splits: Mapping[str, ListedSplit[Example]], images: bool = True) -> list[Problem]:
    problems: list[Problem] = []
    files = {}
    held = {}
    examples = _spelled_alike(splits)
    for name, split in splits.items():
        problems += split.parse().problems
        files[name] = split.files()
        held[name] = in_label_order(examples[name])
    if "train" in splits:
        root = splits["train"].path
        known = in_label_order(splits["train"].whole())
        if len(known) < 2:
            message = f"{root}: has one class, {known[0]}, and a classifier needs two"
            problems.append(Problem("Too few classes", message, fatal=True))
        for name in held:
            for each in sorted({*held[name]} - {*held["train"]}):
                message = f"{root}: {each} has images in {name}, but none in train"
                is_fatal = name == "val" and each not in known
                problems.append(Problem(_UNSEEN[is_fatal], message, is_fatal))
        kind = "Classes with no image in val, which are left out of the score"
        lacking = sorted({*held["train"]} - {*held.get("val", known)})
        problems += [Problem(kind, f"{root}: {each}") for each in lacking]
    if images:
        scans, unreadable = scan_images(file for listed in files.values() for file in listed)
        problems += unreadable
        for name in files.keys() - {"train"}:
            problems += leaks(files.get("train", []), files[name], scans)
    return problems


def _spelled_alike(splits: Mapping[str, ListedSplit[Example]]) -> dict[str, list[Example]]:
    listed = {name: split.parse().items for name, split in splits.items()}
    spellings = common_spellings(map(in_label_order, listed.values()))
    return {n: [Example(i, spellings[folder]) for i, folder in each] for n, each in listed.items()}


def describe(splits: Mapping[str, ListedSplit[Example]], rule: PixelRule) -> Description:
    examples = _spelled_alike(splits)
    counts = [Counter(each.folder for each in listed) for listed in examples.values()]
    names = in_label_order(each for listed in examples.values() for each in listed)
    rows: list[list] = [["class", *splits]]
    rows += [[printable(name), *(count[name] for count in counts)] for name in names]
    rows += [["(all)", *map(len, examples.values())]]
    sheet = sheet_of(
        {name: _class_tiles(listed, rule) for name, listed in examples.items()}, shrunk=2
    )
    sizes = {name: {"images": len(listed)} for name, listed in examples.items()}
    return Description("classification", names, sizes, [table(rows)], check_classes(splits), sheet)


def _class_tiles(examples: Sequence[Example], rule: PixelRule) -> Samples:
    """Yields sample images from each class in turn, so that rare classes are shown too."""
    by_class = defaultdict(list)
    for example in examples:
        by_class[example.folder].append(example)
    for example in filter(None, chain(*zip_longest(*map(shuffled, by_class.values())))):
        with suppress(UserError):  # the checks report this error
            image = photo(example.image, None, rule)
            yield ImageOps.pad(image, (TILE // 2, TILE // 2), color="white"), example.folder
