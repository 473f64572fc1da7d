"""Reads every mask of a split, to learn what they hold."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.media.images import read_header
from cmt_dense.data.media.masks import Contents, read_contents
from cmt_dense.data.once import once
from cmt_dense.data.problems import Problem
from cmt_dense.data.threads import each
from cmt_dense.errors import UserError


@dataclass(frozen=True)
class Survey:
    masks: dict[Path, Contents]
    problems: list[Problem]

    @classmethod
    def joined(cls, surveys: Iterable[Self]) -> Self:
        whole = cls({}, [])
        for part in surveys:
            whole.masks.update(part.masks)
            whole.problems.extend(part.problems)
        return whole

    def counts(self, as_colours: bool) -> Iterator[tuple[Path, dict[int, int] | None]]:
        for path, contents in self.masks.items():
            yield path, contents.colours if as_colours else contents.indices

    def values(self, as_colours: bool = False) -> dict[int, Path]:
        """Each value found, with the first mask that holds it."""
        found: dict[int, Path] = {}
        for path, counts in self.counts(as_colours):
            for value in counts or ():
                found.setdefault(value, path)
        return found

    def first_in_colour(self) -> Path | None:
        return next((path for path, counts in self.counts(False) if counts is None), None)

    def palette_clash(self) -> tuple[Path, Path] | None:
        """Two masks that give one colour different indices, as PNG optimisers leave them."""
        seen: dict[int, dict[int, Path]] = defaultdict(dict)
        colours_of = defaultdict(set)
        for path, contents in self.masks.items():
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
    contents, header = read_contents(pair.mask), read_header(pair.image)
    if contents.size not in (header.stored, header.displayed):
        raise UserError(
            "{}: is {} wide and {} high, but {} is {} wide and {} high".format(
                pair.mask, *contents.size, pair.image.name, *header.displayed
            )
        )
    return contents
