"""Draws a holdout for each batch, so that adding a batch moves no image of the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cmt_dense.data.splits.groups import BY_VIDEO, group_of
from cmt_dense.data.splits.holdout import VAL_SHARE, Holdout, identical
from cmt_dense.data.splits.split import Split
from cmt_dense.errors import UserError


@dataclass(frozen=True)
class HoldoutOptions:
    """None means the default, or what the `recorded` holdouts of a model have."""

    seed: int | None = None
    share: float | None = None
    group: str | None = None
    recorded: Sequence[Holdout] = ()

    @property
    def is_asked_for(self) -> bool:
        return (self.seed, self.share, self.group) != (None, None, None)


def draw_holdouts(
    batches: Sequence[Split],
    known: Sequence[Holdout | None],
    named: Mapping[str, Split],
    options: HoldoutOptions,
) -> list[Holdout | None]:
    """Fills the gaps of `known`. `named` are the splits that the data makes itself."""
    if all(known):
        return list(known)
    first = next(filter(None, known), None)
    seed, share = first.seed if first else options.seed or 0, options.share or VAL_SHARE
    pattern = options.group or (first and first.group) or BY_VIDEO
    files, labelled = ([batch.files(only) for batch in batches] for only in (False, True))
    everything, all_labelled = ([f for each in lists for f in each] for lists in (files, labelled))
    if options.group and not any(group_of(file, pattern) for file in everything):
        raise UserError(f"--group {pattern}: matches no image in {batches[0].images}")
    sides = {file: side for side, split in named.items() for file in split.files()}
    for holdout, listed in zip(known, files, strict=True):
        sides |= {file: holdout.side_of(file) for file in listed} if holdout else {}
    twins = {file: copies for copies in identical([*sides, *everything]) for file in copies}

    def one_by_one(group: str | None) -> list[Holdout]:
        drawn, settled = [], _Settled(sides, twins, group)
        for holdout, own, used in zip(known, files, labelled, strict=True):
            drawn.append(holdout or Holdout.draw(own, used, seed, share, group, settled.among(own)))
            settled.add({file: drawn[-1].side_of(file) for file in own})
        return drawn

    def pooled(group: str | None) -> list[Holdout]:
        shared = Holdout.draw(everything, all_labelled, seed, share, group)
        return [holdout or shared for holdout in known]

    # Frames of a single video cannot stay together.
    for group in (pattern,) if options.group else (pattern, None):
        for draw in (one_by_one, pooled):
            drawn = draw(group)
            filled = {h.side_of(f) for h, used in zip(drawn, labelled, strict=True) for f in used}
            if {*filled, *named} == {"train", "val"}:
                return list(drawn)
    units = f"groups of --group {pattern}" if options.group else "labelled images"
    raise UserError(f"{batches[0].images}: too few distinct {units} to set some aside as val")


class _Settled:
    """The sides of the images so far, which their groups and their copies follow."""

    def __init__(
        self, sides: Mapping[Path, str], twins: Mapping[Path, list[Path]], pattern: str | None
    ) -> None:
        self._twins, self._pattern = twins, pattern
        self._sides: dict[Path | str, str] = {}
        self.add(sides)

    def add(self, sides: Mapping[Path, str]) -> None:
        for file, side in sides.items():
            for key in self._keys(file):
                self._sides.setdefault(key, side)

    def among(self, files: Sequence[Path]) -> dict[Path, str]:
        return {f: self._sides[key] for f in files for key in self._keys(f) if key in self._sides}

    def _keys(self, file: Path) -> list[Path | str]:
        group = None if self._pattern is None else group_of(file, self._pattern)
        return [self._twins.get(file, [file])[0], *filter(None, [group])]
