"""What the formats share that list many images in one file."""

import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from cmt_dense.data.files import MAX_COCO_BYTES, existing, locate, read_bytes, tails
from cmt_dense.data.formats.base import Found, Place
from cmt_dense.data.names import SPLIT_NAMES, WHOLE, folded, split_named_in
from cmt_dense.data.tree import Tree
from cmt_dense.errors import UserError

_PROBED_IMAGES = 200


def found_in(
    tree: Tree,
    file: Path,
    names: Callable[[], Sequence[str]],
    part: str | None = None,
    sources: tuple[Path, ...] = (),
) -> Found:
    """`names` gives the images that `file` lists under `part`, which may name their split."""
    hint = split_named_in(part or "") or tree.split_of(file)
    images = file.parent
    with suppress(UserError):  # whoever needs this split will be told
        images = _image_folder(tree, file, part, hint, names()[:_PROBED_IMAGES])
    split = WHOLE if tree.only and part is None else hint
    return Found(Place(file, part, images), split, export_of(tree, file.parent), sources)


def export_of(tree: Tree, folder: Path) -> Path:
    """The folder above any that names a split."""
    parts = tree.parts(folder)
    named = [n for n, part in enumerate(parts) if split_named_in(part)]
    return tree.root.joinpath(*parts[: named[-1]]) if named else folder


def read_json(path: Path, limit: int = MAX_COCO_BYTES) -> Any:
    try:
        return json.loads(read_bytes(path, limit))
    except UserError:
        raise
    except MemoryError:
        raise UserError(
            f"{path}: too large for the memory that is free. Reading takes about six times its size"
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not readable as JSON ({error})") from error


def read_xml(path: Path, limit: int = MAX_COCO_BYTES) -> ElementTree.Element:
    contents = read_bytes(path, limit)
    try:
        return ElementTree.fromstring(contents)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path}: not readable as XML ({error})") from error


def _image_folder(
    tree: Tree, file: Path, part: str | None, split: str, names: Sequence[str]
) -> Path:
    """Of the places where tools put the images, takes the first that holds most of them."""
    own = (part or file.stem.removeprefix("instances_"), *SPLIT_NAMES.get(split, ()))
    home = file.parents[file.parent.name.lower() == "annotations"]
    usual = [parent / name for name in own for parent in (home, home / "images")]
    usual += [file.parent, *(home / name for name in ("images", "data", "JPEGImages")), home]
    usual += [tree.root / "images", tree.root]
    folders = [path for path in map(existing, dict.fromkeys(usual)) if path and path.is_dir()]

    def held(folder: Path) -> int:
        return sum(os.path.isfile(folder / name) for name in names)  # noqa: PTH113

    def held_by_other_paths(folder: Path) -> int:
        return sum(path is not None for path in locate(names, folder))

    for count in (held, held_by_other_paths):
        # Not simply the fullest: splits may use the same names, and one may have lost a few.
        if best := next((path for path in folders if 2 * count(path) > len(names)), None):
            return best
    folders += _holders(tree, file, split, names)
    counts = {folder: held_by_other_paths(folder) for folder in folders}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else home


def _holders(tree: Tree, file: Path, split: str, names: Sequence[str]) -> list[Path]:
    """The folders that hold such names, the nearest first. Another split's do not count."""
    votes: Counter[Path] = Counter()
    for paths in filter(None, (tails(folded(name)) for name in names)):
        for image in tree.images.get(Path(paths[-1]).stem, ()):
            tail = next((t for t in paths if folded(image.as_posix()).endswith(f"/{t}")), None)
            if tail and (split == WHOLE or tree.split_of(image.parent) in (split, WHOLE)):
                votes[image.parents[tail.count("/")]] += 1
    nearest = sorted(votes, key=lambda folder: -len(os.path.commonpath([folder, file])))
    return [folder for folder in nearest if 2 * votes[folder] >= max(votes.values())][:8]
