"""Chooses what a command reads as each split, holding images out where a batch has no val."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from cmt_dense.data.names import WHOLE
from cmt_dense.data.splits.batch import Batch
from cmt_dense.data.splits.drawing import HoldoutOptions, draw_holdouts
from cmt_dense.data.splits.finding import AnySplit
from cmt_dense.data.splits.holdout import Holdout
from cmt_dense.data.splits.split import Split
from cmt_dense.errors import UserError


def choose_splits(
    data: object,
    found: Mapping[str, AnySplit],
    wanted: Collection[str],
    options: HoldoutOptions,
    is_training: bool,
) -> dict[str, AnySplit]:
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
            holdouts = _recorded([kind((batch,)) for batch in unsplit], options.recorded)
        if is_training:
            settled = {side: kind(tuple(parts[side])) for side in ("train", "val") if parts[side]}
            holdouts = draw_holdouts([kind((b,)) for b in unsplit], holdouts, settled, options)
    unseen = []
    for batch, holdout in zip(unsplit, holdouts, strict=True):
        for side in ("train", "val") if holdout else ():
            parts[side].append(replace(batch, holdout=holdout, side=side))
        if holdout is None and (is_training or batch.split == "train"):
            parts["train"].append(batch)
        elif holdout is None:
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
    """Those that have no val of their own. A val that stands alone serves them all."""
    trained, validated = ({batch.export for batch in parts[name]} for name in ("train", "val"))
    if validated - trained:
        return []
    return [batch for batch in parts["train"] if batch.export not in validated] + parts[WHOLE]


def _recorded(batches: Sequence[Split], recorded: Sequence[Holdout]) -> list[Holdout | None]:
    """Each batch's own, or else that of another in its folder, to which it has been added."""
    found: list[Holdout | None] = []
    for number, batch in enumerate(batches):
        files = batch.files() if recorded else []
        in_place = [h for h in recorded[number : number + 1] if h.likeness(files) == 1]
        best = max(in_place or recorded, key=lambda each: each.likeness(files), default=None)
        found.append(best if best and best.likeness(files) else None)
    roots = [batch.batches[0].root for batch in batches]
    by_root = {root: each for root, each in zip(roots, found, strict=True) if each}
    return [each or by_root.get(root) for root, each in zip(roots, found, strict=True)]
