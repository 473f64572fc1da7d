"""Surveys a folder's masks, and decides which value is which class."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Self

from cmt_dense.console import warn
from cmt_dense.data.cache import once
from cmt_dense.data.files import each
from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.labels.class_table import Classes, ClassTable, find_table
from cmt_dense.data.labels.mask_labels import (
    MOST_GUESSED_CLASSES,
    MaskCoding,
    choose_labels,
    published_labels,
)
from cmt_dense.data.labels.named_masks import NamedMask
from cmt_dense.data.names import common_spellings, match_class
from cmt_dense.data.problems import Problem
from cmt_dense.errors import UserError
from cmt_dense.media.images import read_header
from cmt_dense.media.masks import IGNORED, WHITE, Contents, read_contents

_ASK_FOR_TABLE = "Pass --classes FILE, with a line such as `sky,70,130,180` for each class"


@dataclass(frozen=True)
class Survey:
    """The values that each mask holds, and the problems of the masks that cannot be used."""

    masks: dict[Path | NamedMask, Contents]
    problems: list[Problem]

    @classmethod
    def joined(cls, surveys: Iterable[Self]) -> Self:
        whole = cls({}, [])
        for part in surveys:
            whole.masks.update(part.masks)
            whole.problems.extend(part.problems)
        return whole

    @property
    def files(self) -> dict[Path, Contents]:
        """The masks that are plain files, whose values have no class names."""
        return {path: each for path, each in self.masks.items() if isinstance(path, Path)}

    def named_classes(self) -> list[Sequence[str]]:
        return list(dict.fromkeys(m.classes for m in self.masks if isinstance(m, NamedMask)))

    def counts(self, labels: MaskCoding) -> Iterator[tuple[object, Counter[int] | None]]:
        """Yields each mask with its pixel count per value, or None if `labels` cannot read it."""
        for mask, contents in self.masks.items():
            held = contents.colours if labels.as_colours else contents.indices
            counts: Counter[int] = Counter()
            for name, pixels in (contents.named or {}).items():
                counts[labels.value_of(name)] += pixels
            for value, pixels in (held or {}).items():
                counts[labels.nearest(value)] += pixels
            yield mask, counts or None

    def solid_values(self) -> set[int]:
        return {value for contents in self.files.values() for value in contents.solid}

    def values(self, as_colours: bool = False) -> dict[int, Path]:
        """Maps each value found to the first mask that holds it."""
        found: dict[int, Path] = {}
        for path, contents in self.files.items():
            for value in (contents.colours if as_colours else contents.indices) or ():
                found.setdefault(value, path)
        return found

    def first_in_colour(self) -> Path | None:
        return next((path for path, each in self.files.items() if each.indices is None), None)

    def palette_clash(self) -> tuple[Path, Path] | None:
        """Returns two masks that give one colour different indices, as PNG optimisers cause."""
        seen: dict[int, dict[int, Path]] = defaultdict(dict)
        colours_of = defaultdict(set)
        for path, contents in self.files.items():
            for index, colour in contents.palette.items():
                colours_of[index].add(colour)
                seen[colour].setdefault(index, path)
        for places in seen.values():
            # A palette may repeat a colour. It is a clash only if those indices change colour.
            if len(places) > 1 and any(len(colours_of[i]) > 1 for i in places):
                first, second, *_ = places.values()
                return first, second
        return None


def survey(pairs: Sequence[Pair]) -> Survey:
    return once(tuple(pairs), lambda: _survey(pairs))


def _survey(pairs: Sequence[Pair]) -> Survey:
    found = Survey({}, [])
    for pair, contents in each(_read_pair, pairs, "Reading masks"):
        if isinstance(contents, UserError):
            found.problems.append(Problem("Unusable masks", str(contents), fatal=True))
        else:
            found.masks[pair.mask] = contents
    return found


def _read_pair(pair: Pair) -> Contents:
    mask = pair.mask
    header = read_header(pair.image)
    contents = mask.contents() if isinstance(mask, NamedMask) else read_contents(mask)
    if contents.size not in (header.stored, header.displayed):
        raise UserError(
            "{}: is {} wide and {} high, but {} is {} wide and {} high".format(
                pair.mask, *contents.size, pair.image.name, *header.displayed
            )
        )
    return contents


def published_for(
    pair: Pair, classes: Classes | None, ignore: int | None, known: MaskCoding | None
) -> MaskCoding | None:
    """Returns the coding of ADE20K or Cityscapes, if the pair, the flags and the model fit it."""
    published = published_labels(pair)
    fits_model = published and len((known or published).classes) == len(published.classes)
    if published and fits_model and classes is None and ignore in (None, published.ignored[0]):
        return published
    return None


def decide_labels(
    folder: Path,
    found: Survey,
    classes: Classes | None,
    ignore: int | None,
    known: MaskCoding | None,
) -> MaskCoding:
    """Decides which value in the masks is which class.

    The flags take precedence, then the model's `known` coding, a table in `folder`, and the masks
    themselves. `MaskCoding.faults` then says whether each mask fits the result.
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


def _from_names(found: Survey, given: Classes | None, ignore: int | None) -> MaskCoding:
    """Returns the coding for masks that name their classes: polygons, or files with a table.

    `given` selects among those classes.
    """
    names = _named(found)
    if chosen := given.names if isinstance(given, ClassTable) else given:
        if isinstance(chosen, int) or any(match_class(name, names) is None for name in chosen):
            raise UserError(
                f"--classes: these labels name their own classes, {', '.join(names[:12])}. Name "
                "some of those, or leave it out"
            )
        names = list(chosen)
        ignore = None
    values = [value for value in range(len(names)) if value != ignore]
    if not 2 <= len(values) <= IGNORED:
        raise UserError(f"{next(iter(found.masks))}: has {len(values)} classes, not 2 to {IGNORED}")
    ignored = (IGNORED,) if ignore is None else (ignore,)
    return MaskCoding(tuple(names[value] for value in values), tuple(values), ignored)


def _with_named(labels: MaskCoding, found: Survey) -> MaskCoding:
    """Adds to `labels` the classes that only the named masks have."""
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


def _unsmoothed(found: Survey, classes: Sequence[str] | int | None) -> MaskCoding | None:
    """Returns a two-class coding if the masks were smoothed, or None if they were not.

    Resizing blends a mask's values along every edge, into levels that fill no area.
    """
    values = found.values()
    solid = sorted(found.solid_values())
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
    return MaskCoding(tuple(names), ends, (), is_smoothed=True)


def _from_indices(
    found: Survey, classes: Sequence[str] | int | None, ignore: int | None
) -> MaskCoding:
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


def _from_table(table: ClassTable, found: Survey, ignore: int | None) -> MaskCoding:
    names = [name for row, name in enumerate(table.names) if row != ignore]
    seen = found.values(as_colours=True).keys()
    is_in_table = bool(seen) and seen <= {*(table.colours or ()), WHITE}
    if table.colours is None or not (is_in_table or found.first_in_colour()):
        return _from_indices(found, names, ignore)
    if not 2 <= len(names) <= IGNORED:
        raise UserError(f"{table.path}: needs 2 to {IGNORED} classes, not {len(names)}")
    values = tuple(colour for row, colour in enumerate(table.colours) if row != ignore)
    # White marks ignored pixels, as 255 does in an index mask.
    ignored = tuple(colour for colour in (*table.colours, WHITE) if colour not in values)
    if WHITE in seen and WHITE not in table.colours and len(seen) == 2:
        raise UserError(f"{table.path}: lacks white, which is one of the masks' two colours")
    return MaskCoding(tuple(names), values, tuple(dict.fromkeys(ignored)), as_colours=True)


def _from_colours(example: Path, found: Survey, has_flags: bool) -> MaskCoding:
    colours = sorted(found.values(as_colours=True))
    names = tuple(f"#{colour:06x}" for colour in colours)
    if has_flags or not 2 <= len(colours) <= MOST_GUESSED_CLASSES:
        more = ", …" if len(names) > 12 else ""
        raise UserError(
            f"{example}: holds colours, and nothing says which class each is. The masks hold "
            f"{len(colours)}: {', '.join(names[:12])}{more}. {_ASK_FOR_TABLE}"
        )
    return MaskCoding(names, tuple(colours), (), as_colours=True)
