"""A folder of images for each class; or mmpretrain's lists, or Oxford Flowers as published."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cmt_dense.data.files import (
    IMAGE_SUFFIXES,
    SPLIT_NAMES,
    WHOLE,
    class_name,
    files_under,
    is_data,
    read_lines,
)
from cmt_dense.data.formats.base import Format, Listing, NoLabelsFound, Place
from cmt_dense.data.problems import Problem
from cmt_dense.errors import UserError

_FLOWER_LABELS = "imagelabels.mat"
# As the papers on transfer learning use them.
_FLOWER_SPLITS = {"train": ("trnid", "valid"), "val": ("tstid",), "test": ("tstid",)}
_OF_OTHER_TASKS = {"images", "annotations", "labels", "masks", "jpegimages"}


class Example(NamedTuple):
    image: Path
    folder: str  # the name of its class's folder, or the label that a list gives it


def _read(root: Path, split: str) -> Listing[Example]:
    if (root / _FLOWER_LABELS).is_file():
        return _flowers(root, split), []
    place = root if split == WHOLE else _split_folders(root).get(split)
    if place is None:
        raise UserError(f"{root}: found no {split} split")
    if (listed := root / "meta" / f"{split}.txt").is_file():
        return _from_list(listed, place), []
    return _from_folders(place)


def _find(root: Path) -> dict[str, Place]:
    if (root / _FLOWER_LABELS).is_file():
        return {name: Place(root, name, root) for name in _FLOWER_SPLITS}
    inside = _subfolders(root) if root.is_dir() else []
    if names := {folder.name for folder in inside if folder.name.lower() in _OF_OTHER_TASKS}:
        raise NoLabelsFound(
            f"{root}: has {min(names)}/, like a set of boxes or masks. A classifier needs a "
            "folder for each class"
        )
    places = _split_folders(root) if inside else {}
    # Competitions ship a test/ of unlabelled images.
    labelled = [n for n in places if _subfolders(places[n]) or (root / f"meta/{n}.txt").is_file()]
    if labelled:
        return {name: Place(root, name, root) for name in places if name in (*labelled, "val")}
    if len(inside) == 1 and _subfolders(inside[0]) and not inside[0].is_symlink():
        return _find(inside[0])  # as an archive unpacks
    return {} if places or not inside else {WHOLE: Place(root, WHOLE, root)}


def in_label_order(examples: Iterable[Example]) -> list[str]:
    """By name, as torchvision and the published weights have it; numbers go by value."""
    names = {example.folder for example in examples}
    if all(name.isdecimal() for name in names):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if is_data(path.name) and path.is_dir())


def _split_folders(root: Path) -> dict[str, Path]:
    inside = {path.name.lower(): path for path in _subfolders(root)}
    found = ((split, name) for split, names in SPLIT_NAMES.items() for name in names[::-1])
    return {split: inside[name] for split, name in found if name in inside}


def _from_folders(place: Path) -> Listing[Example]:
    examples, problems = [], []
    for folder in _subfolders(place):
        images, name = files_under(folder, IMAGE_SUFFIXES), class_name(folder.name)
        examples += [Example(image, name) for image in images]
        if not images:
            problems.append(Problem("Folders without images, which are no class", str(folder)))
    for path in sorted(place.iterdir()):
        if is_data(path.name) and path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
            problems.append(Problem("Images in no class's folder, left out", str(path)))
    if not examples:
        raise UserError(
            f"{place}: has no folder of images. Put each image into its class's folder, or list "
            f"them in meta/{place.name}.txt as lines of a path and a label"
        )
    return examples, problems


def _from_list(listed: Path, place: Path) -> list[Example]:
    """mmpretrain's layout, which lets ImageNet's validation images lie in one folder."""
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
    from scipy.io.matlab import MatReadError, loadmat  # which no other data needs

    try:
        labels = loadmat(folder / _FLOWER_LABELS)["labels"].ravel()
        parts = loadmat(folder / "setid.mat")
        numbers = [int(n) for part in _FLOWER_SPLITS[split] for n in parts[part].ravel()]
        return [Example(folder / f"jpg/image_{n:05}.jpg", str(labels[n - 1])) for n in numbers]
    except (OSError, ValueError, LookupError, MatReadError) as error:
        raise UserError(
            f"{folder}: Flowers needs jpg/, {_FLOWER_LABELS} and setid.mat as published ({error})"
        ) from error


_EXPECTED = "cat/, dog/ and so on, either there or inside train/ and val/"
FORMAT = Format("a folder for each class", _EXPECTED, _find, _read, is_implied=True)
