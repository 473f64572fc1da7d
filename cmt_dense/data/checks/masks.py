"""Checks and describes images and their masks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from cmt_dense.data.checks.description import Description, Samples, photo, sheet_of, shuffled
from cmt_dense.data.checks.images import Sizes, check_images
from cmt_dense.data.discovery import TWO_READINGS
from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.labels.class_table import Classes
from cmt_dense.data.labels.mask_classes import Survey, decide_labels, published_for, survey
from cmt_dense.data.labels.mask_labels import MaskCoding, are_grey_levels
from cmt_dense.data.names import match_class
from cmt_dense.data.problems import Problem, printable
from cmt_dense.data.split import ListedSplit
from cmt_dense.errors import UserError
from cmt_dense.media.masks import IGNORED
from cmt_dense.media.pixels import PixelRule
from cmt_dense.viz.drawing import draw_labels, with_legend
from cmt_dense.viz.tables import table


def check_masks(
    splits: Mapping[str, ListedSplit[Pair]], labels: MaskCoding | None, images: bool = True
) -> list[Problem]:
    problems: list[Problem] = []
    sizes: dict[str, Sizes] = {}
    surveys = {}
    for name, split in splits.items():
        pairs = split.parse().items
        problems += split.parse().problems
        if images:
            found = surveys[name] = survey(pairs)
            sizes[name] = {i: found.masks[mask].size for i, mask in pairs if mask in found.masks}
    whole = Survey.joined(surveys.values())
    problems += whole.problems
    if labels is not None:
        problems += labels.faults(whole.counts(labels)) + _coding_warnings(whole, labels)
        if not any(each.fatal for each in problems) and surveys.keys() >= {"train", "val"}:
            problems += _absent_classes(splits["train"].path, surveys, labels)
    return problems + check_images(sizes)


def describe(
    splits: Mapping[str, ListedSplit[Pair]],
    rule: PixelRule,
    given: Classes | None,
    ignore: int | None,
) -> Description:
    pairs = {name: split.parse().items for name, split in splits.items()}
    surveys = {name: survey(listed) for name, listed in pairs.items()}
    # As in training, the test split has no say in the classes.
    found = Survey.joined(s for name, s in surveys.items() if name != "test" or len(surveys) == 1)
    labels = None
    problems = []
    if found.masks:
        try:
            first = next(pair for listed in pairs.values() for pair in listed)
            labels = published_for(first, given, ignore, None)
            labels = labels or decide_labels(
                next(iter(splits.values())).path, found, given, ignore, None
            )
        except UserError as error:
            problems.append(Problem("Classes that cannot be told", str(error), fatal=True))
    problems += check_masks(splits, labels)
    counts = {name: {"images": len(listed)} for name, listed in pairs.items()}
    tables = [table([["split", "images"], *([name, len(pairs[name])] for name in pairs)])]
    if labels is None:
        return Description("semantic", [], counts, tables, problems, None)
    tables += [printable(labels.describe()), _mask_table(surveys, labels)]
    shown: set[int] = set()
    sheet = sheet_of(
        {name: _mask_tiles(listed, labels, shown, rule) for name, listed in pairs.items()}
    )
    names = {number: labels.classes[number] for number in sorted(shown - {IGNORED})}
    sheet = with_legend(sheet, names) if sheet else None
    return Description("semantic", list(labels.classes), counts, tables, problems, sheet)


def _coding_warnings(found: Survey, labels: MaskCoding) -> list[Problem]:
    values = found.values()
    problems = []
    if labels.is_smoothed:
        kind = "Masks with smoothed edges, whose grey levels go to the nearer class"
        blurred = (path for value, path in values.items() if value not in labels.values)
        problems += [Problem(kind, str(path)) for path in blurred]
    elif IGNORED in values and IGNORED in labels.ignored and are_grey_levels(sorted(values)):
        message = (
            f"{values[IGNORED]}: 255 is ignored, as usual, but the levels {sorted(values)} could "
            f"be {len(values)} classes. To read them so, pass --classes {len(values)}"
        )
        problems.append(Problem(TWO_READINGS, message))
    named = dict.fromkeys(name for names in found.named_classes() for name in names)
    lacking = (name for name in named if not match_class(name, labels.classes))
    return problems + [Problem("Classes that the model lacks, ignored", name) for name in lacking]


def _absent_classes(
    folder: Path, surveys: Mapping[str, Survey], labels: MaskCoding
) -> list[Problem]:
    names = dict(zip(labels.values, labels.classes, strict=True))
    held = {}
    for split in ("train", "val"):
        values = {value for _, counts in surveys[split].counts(labels) for value in counts or ()}
        held[split] = [name for value, name in names.items() if value in values]
    problems = [
        Problem(
            "Splits of fewer than two classes, on which a score means nothing",
            f"{folder}: its {split} masks hold no class but {(held[split] or ['the ignored'])[0]}",
            fatal=split == "train",
        )
        for split in held
        if len(held[split]) < 2
    ]
    kind = "Classes with no pixel in train, which cannot be learned"
    unseen = (name for name in held["val"] if name not in held["train"])
    return problems + [Problem(kind, f"{folder}: {name}") for name in unseen]


def _mask_table(surveys: Mapping[str, Survey], labels: MaskCoding) -> str:
    groups = [(name, [value]) for name, value in zip(labels.classes, labels.values, strict=True)]
    groups += [("(ignored)", list(labels.ignored))] if labels.ignored else []
    rows: list[list] = [["class", "value"], *([printable(n), labels.listed(v)] for n, v in groups)]
    for split, found in surveys.items():
        masks = [dict(counts or {}) for _, counts in found.counts(labels)]
        total = sum(sum(counts.values()) for counts in masks) or 1
        rows[0] += [f"{split} images", f"{split} pixels"]
        for row, (_, values) in zip(rows[1:], groups, strict=True):
            pixels = [sum(counts.get(value, 0) for value in values) for counts in masks]
            row += [np.count_nonzero(pixels), f"{sum(pixels) / total:.2%}"]
    return table(rows)


def _mask_tiles(
    pairs: Sequence[Pair], labels: MaskCoding, shown: set[int], rule: PixelRule
) -> Samples:
    for pair in shuffled(pairs):
        with suppress(UserError):  # the checks report this error
            numbers = labels.read(pair.mask)
            image = photo(pair.image, (numbers.shape[1], numbers.shape[0]), rule)
            shown.update(np.unique(numbers).tolist())
            yield draw_labels(image, numbers), pair.image.name
