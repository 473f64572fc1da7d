"""Chooses what a command reads as each split, holding images out where the data has no val."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from cmt_dense.data.files import WHOLE
from cmt_dense.data.splits.finding import AnySplit
from cmt_dense.data.splits.holdout import VAL_SHARE, Holdout
from cmt_dense.errors import UserError


@dataclass(frozen=True)
class HoldoutOptions:
    """None means the default, or what the `recorded` holdout of a model has."""

    seed: int | None = None
    share: float | None = None
    recorded: Holdout | None = None


def choose_splits(
    data: Path,
    found: Mapping[str, AnySplit],
    wanted: Collection[str],
    options: HoldoutOptions,
    is_training: bool,
) -> dict[str, AnySplit]:
    chosen = dict(found)
    base = found.get("train") or found.get(WHOLE)
    if base is not None and is_training:
        chosen["train"] = base
    is_asked_for = (options.seed, options.share) != (None, None)
    if base is None or "val" in found:
        if is_asked_for:
            raise UserError(f"{data}: has a val split, so --split-seed and --val-share do nothing")
    elif "val" in wanted or not is_training:
        holdout = None if is_asked_for else options.recorded
        if holdout and not holdout.was_drawn_from(image.name for image in base.files()):
            holdout = None
        if holdout is None and is_training:
            share = options.share or VAL_SHARE
            holdout = Holdout.draw(
                base.files(), base.files(labelled=True), options.seed or 0, share
            )
        if holdout is not None:
            chosen |= {s: replace(base, holdout=holdout, side=s) for s in ("train", "val")}
        elif WHOLE in found:  # a set that the model has not seen
            chosen |= {name: base for name in ("val", "test") if name not in found}
    for name in wanted:
        if name not in chosen:
            hint = "" if is_training else ". Choose one with --split"
            raise UserError(f"{data}: found no {name} split, only {', '.join(chosen)}{hint}")
    return chosen
