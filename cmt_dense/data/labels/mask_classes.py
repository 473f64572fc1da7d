"""Decides how a folder's masks are read, from the flags, the model and the masks themselves."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from cmt_dense.console import warn
from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.labels.class_table import Classes, ClassTable, find_table
from cmt_dense.data.labels.mask_labels import (
    MOST_GUESSED_CLASSES,
    Labels,
    choose_labels,
    published_labels,
)
from cmt_dense.data.labels.mask_survey import Survey
from cmt_dense.data.media.masks import IGNORED, WHITE
from cmt_dense.data.names import common_spellings, match_class
from cmt_dense.errors import UserError

_ASK_FOR_TABLE = "Pass --classes FILE, with a line such as `sky,70,130,180` for each class"


def published_for(
    pair: Pair, classes: Classes | None, ignore: int | None, known: Labels | None
) -> Labels | None:
    """ADE20K's or Cityscapes' own labels, unless the flags or the model say otherwise."""
    published = published_labels(pair)
    fits_model = published and len((known or published).classes) == len(published.classes)
    if published and fits_model and classes is None and ignore in (None, published.ignored[0]):
        return published
    return None


def decide_labels(
    folder: Path, found: Survey, classes: Classes | None, ignore: int | None, known: Labels | None
) -> Labels:
    """The flags come first, then the model's `known` labels, a table in `folder`, and the masks.

    `Labels.faults` then says whether each mask fits the result.
    """
    if known and classes in (None, len(known.classes)):
        if ignore is None or ignore in known.ignored or (known.as_colours and known.ignored):
            return known
        classes = list(known.classes)
    table = find_table(folder) if classes is None and not found.named_classes() else classes
    if not found.files:
        labels = _from_names(found, table, ignore)
    elif isinstance(table, ClassTable):
        labels = _from_table(table, found, ignore)
    elif coloured := found.first_in_colour():
        labels = _from_colours(coloured, found, has_flags=(classes, ignore) != (None, None))
    else:
        labels = _from_indices(found, table, ignore)
    if found.files and found.named_classes():
        labels = _with_named(labels, found)
    if known and sorted(known.classes) == sorted(labels.classes):
        values = dict(zip(labels.classes, labels.values, strict=True))
        return replace(
            labels, classes=known.classes, values=tuple(values[n] for n in known.classes)
        )
    return labels


def _named(found: Survey, first: Sequence[str] = ()) -> list[str]:
    return list(dict.fromkeys(common_spellings([first, *found.named_classes()]).values()))


def _from_names(found: Survey, given: Classes | None, ignore: int | None) -> Labels:
    """For polygons, and for batches that each have a table. `given` chooses among their classes."""
    names = _named(found)
    if chosen := given.names if isinstance(given, ClassTable) else given:
        if isinstance(chosen, int) or any(match_class(name, names) is None for name in chosen):
            raise UserError(
                f"--classes: these labels name their own classes, {', '.join(names[:12])}. Name "
                "some of those, or leave it out"
            )
        names, ignore = list(chosen), None
    values = [value for value in range(len(names)) if value != ignore]
    if not 2 <= len(values) <= IGNORED:
        raise UserError(f"{next(iter(found.masks))}: has {len(values)} classes, not 2 to {IGNORED}")
    ignored = (IGNORED,) if ignore is None else (ignore,)
    return Labels(tuple(names[value] for value in values), tuple(values), ignored)


def _with_named(labels: Labels, found: Survey) -> Labels:
    """Adds the classes that only the other batches have."""
    if labels.classes in (
        ("background", "foreground"),
        tuple(labels.listed([v]) for v in labels.values),
    ):
        raise UserError(
            f"{next(iter(found.files)).parent}: nothing names the classes of these masks, so they "
            "cannot be matched with those of the other labels. Name them with --classes"
        )
    new = _named(found, labels.classes)[len(labels.classes) :]
    unused = (value for value in count() if value not in (*labels.values, *labels.ignored))
    values = (*labels.values, *islice(unused, len(new)))
    return replace(labels, classes=(*labels.classes, *new), values=values)


def _unsmoothed(found: Survey, classes: Sequence[str] | int | None) -> Labels | None:
    """Resizing blends a mask's values along every edge, into levels that fill no area."""
    values, solid = found.values(), sorted(found.solid_values())
    blends = [value for value in values if value not in solid and value > len(values)]
    size = classes if isinstance(classes, int | None) else len(classes)
    if len(blends) < 2 or max(values) < (size or 0) or size == len(values):
        return None
    ends = (min(values), max(values))
    if not {*solid} <= {*ends} or size not in (None, 2):
        raise UserError(
            f"{values[blends[0]]}: holds levels such as {blends[0]} only along edges, as a mask "
            "does that was smoothed or resized. Export the masks again, with nearest-neighbour "
            "resizing. If each level is a class, say how many there are with --classes"
        )
    names = classes if isinstance(classes, Sequence) else ("background", "foreground")
    return Labels(tuple(names), ends, (), is_smoothed=True)


def _from_indices(found: Survey, classes: Sequence[str] | int | None, ignore: int | None) -> Labels:
    if clash := found.palette_clash():
        raise UserError(
            f"{clash[0]}: gives a colour another palette index than {clash[1]} does, so the "
            f"indices are not labels. {_ASK_FOR_TABLE}"
        )
    if ignore is None and (smoothed := _unsmoothed(found, classes)):
        return smoothed
    values = found.values()
    labels = choose_labels(values, classes, ignore)
    if ignore is not None and ignore < labels.values[-1] and labels.values[-1] not in values:
        warn(
            f"No mask holds {labels.values[-1]}, the value of {labels.classes[-1]!r}. If --classes "
            f"also names the ignored label {ignore}, leave that name out"
        )
    return labels


def _from_table(table: ClassTable, found: Survey, ignore: int | None) -> Labels:
    names = [name for row, name in enumerate(table.names) if row != ignore]
    seen = found.values(as_colours=True).keys()
    is_in_table = bool(seen) and seen <= {*(table.colours or ()), WHITE}
    if table.colours is None or not (is_in_table or found.first_in_colour()):
        return _from_indices(found, names, ignore)
    if not 2 <= len(names) <= IGNORED:
        raise UserError(f"{table.path}: needs 2 to {IGNORED} classes, not {len(names)}")
    values = tuple(colour for row, colour in enumerate(table.colours) if row != ignore)
    # White stands where an index mask has 255.
    ignored = tuple(colour for colour in (*table.colours, WHITE) if colour not in values)
    if WHITE in seen and WHITE not in table.colours and len(seen) == 2:
        raise UserError(f"{table.path}: lacks white, which is one of the masks' two colours")
    return Labels(tuple(names), values, tuple(dict.fromkeys(ignored)), as_colours=True)


def _from_colours(example: Path, found: Survey, has_flags: bool) -> Labels:
    colours = sorted(found.values(as_colours=True))
    names = tuple(f"#{colour:06x}" for colour in colours)
    if has_flags or not 2 <= len(colours) <= MOST_GUESSED_CLASSES:
        raise UserError(
            f"{example}: holds colours, and nothing says which class each is. The masks hold "
            f"{len(colours)}: {', '.join(names[:12])}{', …' * (len(names) > 12)}. {_ASK_FOR_TABLE}"
        )
    return Labels(names, tuple(colours), (), as_colours=True)
