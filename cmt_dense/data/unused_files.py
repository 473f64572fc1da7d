"""Lists the images and label files that no split uses, and explains why."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from cmt_dense.data.discovery import TWO_READINGS, Discovery, LabelKind
from cmt_dense.data.files import (
    VIDEO_SUFFIXES,
    Unused,
    is_image,
    why_unreadable,
)
from cmt_dense.data.formats.base import Format
from cmt_dense.data.formats.unsupported import format_of
from cmt_dense.data.formats.yolo import SETTINGS_SUFFIXES
from cmt_dense.data.names import folded, split_called
from cmt_dense.data.problems import Problem
from cmt_dense.data.tree import Tree
from cmt_dense.errors import UserError
from cmt_dense.files import head

_LABEL_SUFFIXES = (".json", ".xml", ".csv", ".tsv", ".names", ".labels", *SETTINGS_SUFFIXES)
# What tools write beside their labels.
_COMPANIONS = ["notes.json", "labelmap.txt", "classes.txt", "_classes.csv", "dataset_meta.json"]
_COMPANIONS += ["to_label.csv", "labeling_config.txt"]  # written by `predict --format`
_UNSURE = "it may belong to labels that could not be read"


def unused_files(kind: LabelKind, found: Discovery) -> tuple[list[Unused], list[Problem]]:
    """Returns the unused files, and the search's warnings followed by one for each such file."""
    real_folder = cache(os.path.realpath)

    def key(file: Path) -> tuple[str, str]:
        return real_folder(file.parent), file.name

    used = set(map(key, found.sources))
    is_whole = True
    for split in found.splits.values():
        for batch in split.batches:
            used.add(key(batch.place.path))
            try:
                alone = type(split)((batch,))
                used.update(map(key, (*alone.files(), *alone.sources())))
                faults = (problem for problem in batch.parse().problems if problem.fatal)
                for message in (each.message for each in faults):
                    # It begins with the file, whose path may hold the separator too.
                    used.update(
                        key(Path(message[: end.start()])) for end in re.finditer(": ", message)
                    )
            except UserError:  # the checks report this error
                is_whole = False
    unused = list[Unused]()
    problems = list(found.problems)
    for tree in (tree for tree in found.trees if not tree.only):
        left = [file for files in tree.folders.values() for file in files if key(file) not in used]
        masks = _masks_beside(tree, kind.also_read_as) if any(map(is_image, left)) else {}
        reasons = found.passed_over | masks
        for each in _explained(kind, tree, left, reasons):
            is_sure = is_whole or each.path in reasons
            unused.append(each if is_sure else each._replace(reason=_UNSURE))
        unused += [Unused(*each) for each in tree.closed.items()]
        if masks:
            message = (
                f"{tree.root}: is read as objects, and holds images with masks too. To read "
                "those, pass --task semantic"
            )
            problems.append(Problem(TWO_READINGS, message))
    unused = list(dict.fromkeys(unused))
    return unused, problems + [each.problem for each in unused]


def _explained(
    kind: LabelKind, tree: Tree, files: list[Path], known: dict[Path, str]
) -> Iterator[Unused]:
    for file in files:
        if is_image(file):
            reason = known.get(file, kind.unlabelled)
        elif file.suffix.lower() in VIDEO_SUFFIXES:
            reason = "training takes a video's frames as images, and not the video"
        else:
            reason = known.get(file) or why_unreadable(file) or _why_unread(tree, file) or ""
        if reason:
            yield Unused(file, reason)


def _why_unread(tree: Tree, file: Path) -> str | None:
    """Returns why a label file was not read, or None if it does not look like a label file."""
    suffix = file.suffix.lower()
    has_image = folded(file.stem) in tree.images
    if name := format_of(file):
        return f"it is in a format that cmt-dense does not read: {name}"
    if file.name.lower() in _COMPANIONS or suffix not in (*_LABEL_SUFFIXES, ".txt"):
        return None
    if has_image:
        return "its image is in no split, or has other labels, or it is in no format that is read"
    if "ImageSets" in file.parts:  # VOC's lists for its other tasks
        return None
    if suffix == ".txt" and split_called(file.stem):
        return "it may list a split, but other files decide the splits" if head(file) else None
    if suffix == ".txt":
        is_labels = head(file)[:1].isdigit() or "label" in file.parent.name.lower()
        return "it has no image of its name" if is_labels else None
    return "it holds no labels that are read for this task"


def _masks_beside(tree: Tree, formats: Sequence[Format]) -> dict[Path, str]:
    pairs = []
    for each in formats:
        for found in each.find(tree):
            with suppress(UserError):
                pairs += each.parse(found.place).items
    reason = "it belongs to the images and masks, which --task semantic reads"
    return {file: reason for pair in pairs for file in pair if isinstance(file, Path)}
