"""Where two exports label the same images, chooses the one to read, and says so."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from cmt_dense.data.names import WHOLE, folded
from cmt_dense.data.problems import Problem
from cmt_dense.data.splits.batch import Batch
from cmt_dense.data.splits.split import Split
from cmt_dense.errors import UserError

TWO_READINGS = "Data that can be read in two ways"


def without_rivals(
    batches: Sequence[Batch], kind: type[Split], preferred: str | None
) -> tuple[list[Batch], dict[Path, str], list[Problem]]:
    """The batches to read, in their order; the files of the others; and what to tell the user."""
    splits = [batch.split for batch in batches]
    is_plain = len({*splits}) == len(splits) and (WHOLE not in splits or len(splits) == 1)
    if is_plain and len({batch.format for batch in batches}) == 1:
        return list(batches), {}, []  # without reading any
    formats = list(dict.fromkeys(batch.format for batch in batches))

    def rank(number: int) -> tuple[bool, int, bool]:
        batch = batches[number]
        return batch.format.key != preferred, formats.index(batch.format), batch.split == WHOLE

    kept: dict[int, int] = {}  # each with its number of images
    owners: dict[object, list[int]] = defaultdict(list)
    passed_over, problems = dict[Path, str](), []
    for number in sorted(range(len(batches)), key=rank):
        batch = batches[number]
        try:
            images = set(kind((batch,)).files(labelled=True) or kind((batch,)).files())
        except UserError as error:
            if any(_is_stale(batch, batches[n]) for n in kept):
                passed_over[batch.place.path] = f"other labels are read in its place. {error}"
                continue
            images = set()  # it stays, so that whoever needs it is told
        # An export whose images were moved into split folders has only their names in common.
        keys = [image if image.is_file() else folded(image.name) for image in images]
        shared = Counter(
            n for key in keys for n in owners.get(key, ()) if _compete(batch, batches[n])
        )
        rival = next(
            (n for n, count in shared.most_common(1) if 2 * count > min(kept[n], len(keys))), None
        )
        if rival is None:
            kept[number] = len(keys)
            for key in (*images, *{folded(image.name) for image in images}):
                owners[key].append(number)
            continue
        winner = batches[rival]
        _require_choosable(winner, batch)
        reason = f"{winner.place.path} labels the same images, and is read in its place"
        passed_over |= dict.fromkeys(kind((batch,)).sources(), reason)
        if batch.format != winner.format and winner.format.key != preferred:
            message = (
                f"{winner} is read, as {winner.format.name}. {batch} labels the same images, as "
                f"{batch.format.name}; to read that, pass --format {batch.format.key}"
            )
            problems.append(Problem(TWO_READINGS, message))
    return [batches[number] for number in sorted(kept)], passed_over, problems


def _is_stale(broken: Batch, whole: Batch) -> bool:
    """As a data.yaml is, whose labels have since been converted."""
    is_above = whole.place.path.is_relative_to(broken.place.path.parent)
    return broken.format != whole.format and broken.place.path.is_file() and is_above


def _compete(first: Batch, second: Batch) -> bool:
    """An image in both train and val of one export is a leak, which the checks name."""
    splits = {first.split, second.split}
    return first.format != second.format or len(splits) == 1 or WHOLE in splits


def _require_choosable(first: Batch, second: Batch) -> None:
    one, other = first.place.path, second.place.path
    is_tied = (first.format, first.split) == (second.format, second.split) and first.split != "test"
    if is_tied and one != other and one.is_file() and other.is_file():
        raise UserError(
            f"{first.root}: both {one} and {other} could be its labels. Remove one, or name the "
            f"right one: --data FILE{one.suffix}"
        )
