"""A folder of images for each class; or mmpretrain's lists, or Oxford Flowers as published."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from cmt_dense.data.files import IMAGE_SUFFIXES, files_under, is_data, read_lines
from cmt_dense.data.formats.base import Format, Found, Listing, NoLabelsFound, Place
from cmt_dense.data.names import SPLIT_NAMES, WHOLE, class_name
from cmt_dense.data.problems import Problem
from cmt_dense.data.tree import Tree
from cmt_dense.errors import UserError

_FLOWER_LABELS = "imagelabels.mat"
# The splits of Oxford Flowers, as the papers on transfer learning use them.
_FLOWER_SPLITS = {"train": ("trnid", "valid"), "val": ("tstid",), "test": ("tstid",)}
_OF_OTHER_TASKS = {"images", "annotations", "labels", "masks", "jpegimages"}
# One folder from each of the next two sets, side by side, also means boxes or masks.
_PHOTOS = {"image", "img", "imgs"}
_LABELS = {"label", "mask", "annotation", "ann", "gt"}
_BATCHES = "Folders that could be batches of the same classes, each read as one class"


class Example(NamedTuple):
    image: Path
    folder: str  # the name of its class's folder, or the label that a list gives it


def _read(place: Place) -> Listing[Example]:
    root = place.path
    split = str(place.part)
    if (root / _FLOWER_LABELS).is_file():
        return Listing(_flowers(root, split), [])
    folder = root if split == WHOLE else _split_folders(root).get(split)
    if folder is None:
        raise UserError(f"{root}: found no {split} split")
    if (listed := root / "meta" / f"{split}.txt").is_file():
        return Listing(_from_list(listed, folder), [], (listed,))
    return _from_folders(folder)


def _find(tree: Tree) -> Iterator[Found]:
    if not tree.only:
        yield from (Found(Place(root, name, root), name) for root, name in _splits_in(tree.root))


def _splits_in(root: Path) -> list[tuple[Path, str]]:
    if (root / _FLOWER_LABELS).is_file():
        return [(root, name) for name in _FLOWER_SPLITS]
    inside = _subfolders(root)
    names = {folder.name.lower() for folder in inside}
    if odd := names & _OF_OTHER_TASKS or (names & _LABELS and names & _PHOTOS):
        raise NoLabelsFound(
            f"{root}: has {min(odd)}/, like a set of boxes or masks. A classifier needs a "
            "folder for each class"
        )
    places = _split_folders(root) if inside else {}
    # Competitions ship a test/ of unlabelled images.
    labelled = [n for n in places if _subfolders(places[n]) or (root / f"meta/{n}.txt").is_file()]
    if labelled:
        has_val = "val" in places and files_under(places["val"], IMAGE_SUFFIXES)
        return [(root, name) for name in places if (has_val if name == "val" else name in labelled)]
    if len(inside) == 1 and _subfolders(inside[0]) and not inside[0].is_symlink():
        return _splits_in(inside[0])  # an unpacked archive often adds one outer folder
    return [] if places or not inside else [(root, WHOLE)]


def in_label_order(examples: Iterable[Example]) -> list[str]:
    """Returns the classes sorted by name, as torchvision and the published weights order them.

    If all names are numbers, they are sorted by value.
    """
    names = {example.folder for example in examples}
    if all(name.isdecimal() for name in names):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)


def _subfolders(folder: Path) -> list[Path]:
    # `unused_files` reports a folder that cannot be opened.
    inside = folder.iterdir() if os.access(folder, os.R_OK) else ()
    return sorted(path for path in inside if is_data(path.name) and path.is_dir())


def _split_folders(root: Path) -> dict[str, Path]:
    inside = {path.name.lower(): path for path in _subfolders(root)}
    found = ((split, name) for split, names in SPLIT_NAMES.items() for name in names[::-1])
    return {split: inside[name] for split, name in found if name in inside}


def _from_folders(place: Path) -> Listing[Example]:
    examples = []
    problems = []
    for folder in _subfolders(place):
        images = files_under(folder, IMAGE_SUFFIXES)
        name = class_name(folder.name)
        examples += [Example(image, name) for image in images]
        if not images:
            problems.append(Problem("Folders without images, which are no class", str(folder)))
    inner = [{each.name.lower() for each in _subfolders(folder)} for folder in _subfolders(place)]
    if len(inner) > 1 and len(set.intersection(*inner)) > 1:
        first, second, *_ = _subfolders(place)
        remedy = f"To read the folders inside them as the classes, pass --data {first} {second}"
        problems.append(Problem(_BATCHES, f"{place}: {remedy}"))
    if not examples:
        raise UserError(
            f"{place}: has no folder of images. Put each image into its class's folder, or list "
            f"them in meta/{place.name}.txt as lines of a path and a label"
        )
    return Listing(examples, problems)


def _from_list(listed: Path, place: Path) -> list[Example]:
    """Reads mmpretrain's list of paths and labels, as used for ImageNet's flat val folder."""
    examples = []
    for number, line in enumerate(read_lines(listed), 1):
        fields = line.rsplit(maxsplit=1)
        if line and not (len(fields) == 2 and fields[1].isdecimal()):
            raise UserError(f"{listed}: line {number} is not a path and a whole number")
        if line:
            examples.append(Example(place / fields[0].replace("\\", "/"), str(int(fields[1]))))
    if not examples:
        raise UserError(f"{listed}: lists no images")
    train = _split_folders(place.parent).get("train")
    if train is not None and not listed.with_name("train.txt").is_file():
        names = [class_name(folder.name) for folder in _subfolders(train)]
        if (most := max(int(example.folder) for example in examples)) >= len(names):
            raise UserError(f"{listed}: has the label {most}, but {train} has {len(names)} classes")
        return [Example(image, names[int(label)]) for image, label in examples]
    return examples


def _flowers(folder: Path, split: str) -> list[Example]:
    from scipy.io.matlab import MatReadError, loadmat  # no other data needs this import

    try:
        labels = loadmat(folder / _FLOWER_LABELS)["labels"].ravel()
        parts = loadmat(folder / "setid.mat")
        numbers = [int(n) for part in _FLOWER_SPLITS[split] for n in parts[part].ravel()]
        return [Example(folder / f"jpg/image_{n:05}.jpg", str(labels[n - 1])) for n in numbers]
    except (OSError, ValueError, LookupError, MatReadError) as error:
        raise UserError(
            f"{folder}: Flowers needs jpg/, {_FLOWER_LABELS} and setid.mat as published ({error})"
        ) from error


FORMAT = Format("a folder for each class", "classes", _find, _read, is_implied=True)
