"""Reads every mask of a split, to learn what they hold."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.labels.mask_labels import Labels
from cmt_dense.data.labels.named_masks import NamedMask
from cmt_dense.data.media.images import read_header
from cmt_dense.data.media.masks import Contents, read_contents
from cmt_dense.data.once import once
from cmt_dense.data.problems import Problem
from cmt_dense.data.threads import each
from cmt_dense.errors import UserError


@dataclass(frozen=True)
class Survey:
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
        """The masks that hold bare values."""
        return {path: each for path, each in self.masks.items() if isinstance(path, Path)}

    def named_classes(self) -> list[Sequence[str]]:
        return list(dict.fromkeys(m.classes for m in self.masks if isinstance(m, NamedMask)))

    def counts(self, labels: Labels) -> Iterator[tuple[object, Counter[int] | None]]:
        """Each mask's pixels by the values of `labels`, or None if it cannot be read so."""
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
        """Each value found, with the first mask that holds it."""
        found: dict[int, Path] = {}
        for path, contents in self.files.items():
            for value in (contents.colours if as_colours else contents.indices) or ():
                found.setdefault(value, path)
        return found

    def first_in_colour(self) -> Path | None:
        return next((path for path, each in self.files.items() if each.indices is None), None)

    def palette_clash(self) -> tuple[Path, Path] | None:
        """Two masks that give one colour different indices, as PNG optimisers leave them."""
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
    mask, header = pair.mask, read_header(pair.image)
    contents = mask.contents() if isinstance(mask, NamedMask) else read_contents(mask)
    if contents.size not in (header.stored, header.displayed):
        raise UserError(
            "{}: is {} wide and {} high, but {} is {} wide and {} high".format(
                pair.mask, *contents.size, pair.image.name, *header.displayed
            )
        )
    return contents
