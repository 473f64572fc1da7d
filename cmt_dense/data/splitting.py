"""Chooses what a command reads as each split, and draws holdouts where val is missing."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from cmt_dense.data.checks.images import look_alikes
from cmt_dense.data.checks.scans import thumbnails_of
from cmt_dense.data.discovery import AnySplit
from cmt_dense.data.guesses import advice, guesses_in
from cmt_dense.data.holdout import BY_VIDEO, VAL_SHARE, Holdout, group_of, identical
from cmt_dense.data.names import WHOLE
from cmt_dense.data.near_copies import bundles_of, near_copies_among
from cmt_dense.data.split import Batch, Split
from cmt_dense.errors import UserError

_COMPARED_FIRST = 64  # images, which nearly always suffice to recognise the training set
_SLACK = 0.25  # by which val's share of the images may exceed the one that was asked for


@dataclass(frozen=True)
class HoldoutOptions:
    """How to hold out a val split. None means the default, or what a model has `recorded`."""

    seed: int | None = None
    share: float | None = None
    group: str | None = None
    recorded: Sequence[Holdout] = ()
    # Thumbnails of the model's training images. They tell those from others of the same names.
    seen: np.ndarray | None = field(default=None, compare=False)

    @property
    def is_asked_for(self) -> bool:
        return (self.seed, self.share, self.group) != (None, None, None)


def draw_holdouts(
    batches: Sequence[Split],
    known: Sequence[Holdout | None],
    named: Mapping[str, Split],
    options: HoldoutOptions,
) -> list[Holdout | None]:
    """Returns a holdout for each batch, drawing a new one wherever `known` has None.

    `named` holds the train and val splits that the data already has.
    """
    guessed = {file: record for batch in batches for file, record in guesses_in(batch).items()}
    unscored = dict.fromkeys(guessed, "train")
    if all(known):
        return [holdout and holdout.giving(unscored) for holdout in known]
    first = next(filter(None, known), None)
    seed = first.seed if first else options.seed or 0
    share = options.share or VAL_SHARE
    pattern = options.group or (first and first.group) or BY_VIDEO
    files, labelled = ([batch.files(only) for batch in batches] for only in (False, True))
    everything, all_labelled = ([f for each in lists for f in each] for lists in (files, labelled))
    if options.group and not any(group_of(file, pattern) for file in everything):
        raise UserError(f"--group {pattern}: matches no image in {batches[0].images}")
    sides = {file: side for side, split in named.items() for file in split.files()}
    for holdout, listed in zip(known, files, strict=True):
        sides |= {file: holdout.side_of(file) for file in listed} if holdout else {}
    classes = {file: names for batch in batches for file, names in batch.classes_by_file().items()}
    groups, needed = bundles_of([*sides, *everything], classes)
    forced = dict.fromkeys(needed, "train") | unscored

    def one_by_one(group: str | None, twins: Mapping[Path, Path]) -> list[Holdout]:
        drawn = []
        settled = _Settled(sides, twins, group)
        for holdout, own, used in zip(known, files, labelled, strict=True):
            given = settled.among(own) | {file: forced[file] for file in own if file in forced}
            drawn.append(holdout or Holdout.draw(own, used, seed, share, group, given, twins))
            if len(drawn) < len(known):
                settled.add({file: drawn[-1].side_of(file) for file in own})
        return drawn

    def pooled(group: str | None, twins: Mapping[Path, Path]) -> list[Holdout]:
        given = {file: forced[file] for file in everything if file in forced}
        shared = Holdout.draw(everything, all_labelled, seed, share, group, given, twins)
        return [holdout or shared for holdout in known]

    def groupings() -> Iterator[tuple[str | None, dict[Path, Path]]]:
        """Yields ever looser ones, since a single video or two like images must be split too."""
        last = pattern if options.group else None
        near = _leaders(groups)
        yield from ((group, near) for group in dict.fromkeys((pattern, last)))
        yield last, _leaders(identical([*sides, *everything]))

    for group, twins in groupings():
        for draw in (one_by_one, pooled):
            drawn = [holdout.giving(unscored) for holdout in draw(group, twins)]
            pairs = zip(drawn, labelled, strict=True)
            counts = Counter(holdout.side_of(file) for holdout, used in pairs for file in used)
            # Batches that are each one group take their sides by chance, so too many may be val.
            is_fair = (
                draw is pooled
                or len(known) == 1
                or counts["val"] <= (share + _SLACK) * counts.total()
            )
            if {*counts, *named} == {"train", "val"} and (is_fair or named or any(known)):
                return list(drawn)
    if guessed:
        raise UserError(
            f"{batches[0].images}: has a model's guesses as labels, which cannot serve as val. "
            + advice(min(guessed.values()))
        )
    units = f"groups of --group {pattern}" if options.group else "labelled images"
    raise UserError(f"{batches[0].images}: too few distinct {units} to set some aside as val")


def _leaders(groups: Sequence[Sequence[Path]]) -> dict[Path, Path]:
    """Maps each image to one that stands for all the groups that share images with its own."""
    joined = DisjointSet(file for group in groups for file in group)
    for first, *others in groups:
        for other in others:
            joined.merge(first, other)
    return {file: joined[file] for file in joined}


class _Settled:
    """The sides given to images so far. Their copies and their groups must take the same side."""

    def __init__(
        self, sides: Mapping[Path, str], twins: Mapping[Path, Path], pattern: str | None
    ) -> None:
        self._twins = twins
        self._pattern = pattern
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
        return [self._twins.get(file, file), *filter(None, [group])]


def choose_splits(
    data: object,
    found: Mapping[str, AnySplit],
    wanted: Collection[str],
    options: HoldoutOptions,
    is_training: bool,
) -> dict[str, AnySplit]:
    """Returns the splits that a command reads, with val held out from batches that have none."""
    kind = type(next(iter(found.values())))
    parts = {
        name: list(found[name].batches) if name in found else []
        for name in ("train", "val", "test", WHOLE)
    }
    unsplit = _unsplit(parts)
    if (options.seed, options.share) != (None, None) and not unsplit:
        raise UserError(f"{data}: has a val split, so --split-seed and --val-share do nothing")
    parts["train"] += parts[WHOLE] if is_training else []
    parts["train"] = [batch for batch in parts["train"] if batch not in unsplit]
    holdouts: list[Holdout | None] = [None] * len(unsplit)
    if unsplit and ("val" in wanted or not is_training):
        if not options.is_asked_for:
            holdouts = _recorded([kind((batch,)) for batch in unsplit], options)
        if is_training:
            settled = {side: kind(tuple(parts[side])) for side in ("train", "val") if parts[side]}
            holdouts = draw_holdouts([kind((b,)) for b in unsplit], holdouts, settled, options)
    unseen = []
    for batch, holdout in zip(unsplit, holdouts, strict=True):
        if holdout is not None:
            for side in ("train", "val"):
                parts[side].append(replace(batch, holdout=holdout, side=side))
        elif is_training or batch.split == "train":
            parts["train"].append(batch)
        else:
            unseen.append(batch)
    parts["val"] += unseen
    parts["test"] = parts["test"] or unseen
    chosen = {name: kind(tuple(batches)) for name, batches in parts.items() if batches}
    for name in wanted:
        if name not in chosen:
            hint = "" if is_training else ". Choose one with --split"
            raise UserError(f"{data}: found no {name} split, only {', '.join(chosen)}{hint}")
    return chosen


def _unsplit(parts: Mapping[str, list[Batch]]) -> list[Batch]:
    """Returns the batches that need a holdout, since their export has no val split.

    If some export has val but no train, it serves as val for all, and none needs a holdout.
    """
    trained, validated = ({batch.export for batch in parts[name]} for name in ("train", "val"))
    if validated - trained:
        return []
    return [batch for batch in parts["train"] if batch.export not in validated] + parts[WHOLE]


def _recorded(batches: Sequence[Split], options: HoldoutOptions) -> list[Holdout | None]:
    """Matches each batch to the recorded holdout that was drawn for its images, or to None.

    A batch that was added later takes the holdout of another under the same path of --data.
    """
    recorded = options.recorded
    found: list[Holdout | None] = []
    for number, batch in enumerate(batches):
        files = batch.files() if recorded else []
        in_place = [h for h in recorded[number : number + 1] if h.likeness(files) == 1]
        best = max(in_place or recorded, key=lambda each: each.likeness(files), default=None)
        is_known = best and best.likeness(files) and _may_hold_any(files, options.seen)
        found.append(best if is_known else None)
    roots = [batch.batches[0].root for batch in batches]
    by_root = {root: each for root, each in zip(roots, found, strict=True) if each}
    return [each or by_root.get(root) for root, each in zip(roots, found, strict=True)]


def _may_hold_any(files: Sequence[Path], seen: np.ndarray | None) -> bool:
    """Whether some file looks like one of the `seen` thumbnails, or there are none to go by."""
    if seen is None or not len(seen):
        return True
    asked = (thumbnails_of(x)[1] for x in (files[:_COMPARED_FIRST], files[_COMPARED_FIRST:]))
    return any(look_alikes(seen, each) or near_copies_among(seen, each) for each in asked)
