"""Joins batches into one split, and matches their classes by name."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cmt_dense.data.files import locate
from cmt_dense.data.formats.base import Listing
from cmt_dense.data.formats.class_folders import Example
from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.labels.class_table import find_table
from cmt_dense.data.labels.named_masks import TabledMask
from cmt_dense.data.labels.objects import CocoFile
from cmt_dense.data.names import common_spellings
from cmt_dense.data.problems import MISSING, Problem

_TWICE = "Images that two batches label, of which the first is read"
_NAMELESS = "Batches that only number their classes, which cannot be matched by name"


def merge_objects(parts: Sequence[tuple[CocoFile, Path]], path: Path, folder: Path) -> CocoFile:
    """Each part comes with its folder of images. The result's names are relative to `folder`."""
    spellings = common_spellings(list(part.category_ids) for part, _ in parts)
    ids = {name: n for n, name in enumerate(dict.fromkeys(spellings.values()), 1)}
    sources = tuple(source for part, _ in parts for source in part.sources)
    merged, owners = CocoFile(path, [], [], ids, [], sources), _owners(parts)
    for number, (part, images) in enumerate(parts):
        merged.problems.extend(part.problems)
        if part.is_nameless() and not all(other.is_nameless() for other, _ in parts):
            message = f"{part.path}: add a classes.txt, or name them in order with --classes"
            merged.problems.append(Problem(_NAMELESS, message, fatal=True))
        classes = {key: ids[spellings[name]] for name, key in part.category_ids.items()}
        used, kept = {each["image_id"] for each in part.annotations}, {}
        files = locate([image["file_name"] for image in part.images], images)
        for image, file in zip(part.images, files, strict=True):
            if file is None:
                message = f"{part.path}: lists {image['file_name']}, which is not in {images}"
                merged.problems.append(Problem(MISSING, message, fatal=True))
            elif owners[file] == number:
                kept[image["id"]] = len(merged.images) + 1
                name = Path(os.path.relpath(file, folder)).as_posix()
                merged.images.append({**image, "id": kept[image["id"]], "file_name": name})
            elif image["id"] in used:
                merged.problems.append(Problem(_TWICE, f"{file}: {part.path} is passed over"))
        for each in (each for each in part.annotations if each["image_id"] in kept):
            keys = {"image_id": kept[each["image_id"]], "category_id": classes[each["category_id"]]}
            merged.annotations.append({**each, **keys, "id": len(merged.annotations) + 1})
    return merged


def _owners(parts: Sequence[tuple[CocoFile, Path]]) -> dict[Path | None, int]:
    """The first part that has objects for an image, or else the first that lists it."""
    listing: dict[Path | None, int] = {}
    labelling: dict[Path | None, int] = {}
    for number, (part, images) in enumerate(parts):
        used = {each["image_id"] for each in part.annotations}
        files = locate([image["file_name"] for image in part.images], images)
        for image, file in zip(part.images, files, strict=True):
            (labelling if image["id"] in used else listing).setdefault(file, number)
    return listing | labelling


def merge_listings(parts: Sequence[Listing[Any]]) -> Listing[Any]:
    folders = ({e.folder: 0 for e in part.items if isinstance(e, Example)} for part in parts)
    spellings, items = common_spellings(map(list, folders)), dict[Path, Pair | Example]()
    problems = [problem for part in parts for problem in part.problems]
    for each in (each for part in parts for each in part.items):
        each = each._replace(folder=spellings[each.folder]) if isinstance(each, Example) else each
        if items.setdefault(each.image, each) is not each:
            problems.append(Problem(_TWICE, str(each.image)))
    return Listing(list(items.values()), problems, tuple(s for part in parts for s in part.sources))


def with_own_table(listing: Listing[Pair], folder: Path) -> Listing[Pair]:
    """Its masks name their classes, if `folder` has a table of them."""
    if not (table := folder.is_dir() and find_table(folder)):
        return listing
    classes = tuple(table.names)
    pairs = [
        Pair(i, TabledMask(m, classes, table) if isinstance(m, Path) else m)
        for i, m in listing.items
    ]
    return replace(listing, items=pairs)
