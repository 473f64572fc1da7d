"""Finds the splits of a detection data set in a folder, as labelling tools lay them out."""

import json
import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from cmt_dense.data.files import (
    IMAGE_SUFFIXES,
    SPLIT_NAMES,
    WHOLE,
    files_under,
    is_data,
    locate,
    split_named_in,
)
from cmt_dense.data.split import Split
from cmt_dense.data.yolo import NAME_LISTS, YAML_SUFFIXES, yaml_splits
from cmt_dense.errors import UserError

__all__ = ["NoObjectsFound", "Split", "find_split", "find_splits"]

# (annotation file, image folder), in order of preference. They win over any other file.
_LAYOUTS = [
    ("annotations/instances_{split}2017.json", "{split}2017"),
    ("annotations/instances_{split}.json", "{split}"),
    ("annotations/{split}.json", "{split}"),
]
_OTHER_TASKS = ("captions_", "image_info_", "panoptic_", "person_keypoints_", "stuff_")
_SMALL_FILE_BYTES = 2**20
_PROBED_IMAGES = 200


class NoObjectsFound(UserError):
    """A folder holds nothing like COCO, YOLO or VOC labels."""


def find_splits(data: Path) -> dict[str, Split]:
    """Those of "train", "val" and "test" that are there, or else "all".

    `data` is a folder, a COCO file or a data.yaml. The paths returned are absolute.
    """
    if not data.exists():
        raise UserError(f"{data}: no such folder. --data takes COCO, YOLO or Pascal VOC labels")
    root = data.resolve()
    if root.is_file() and root.suffix.lower() in YAML_SUFFIXES:
        return _from_yaml(root)
    if root.is_file():
        is_nested = root.parent.name.lower() == "annotations"
        return {WHOLE: _with_images(root, root.parents[is_nested], split_named_in(root.stem))}
    if found := _coco(root) or _yolo(root) or _voc(root):
        return found
    inside = [path for path in root.iterdir() if is_data(path.name)]
    if len(inside) == 1 and inside[0].is_dir() and not inside[0].is_symlink():
        try:
            return find_splits(inside[0])  # as an archive unpacks
        except NoObjectsFound:
            pass
    strays = "".join(f" {path.name} is not a COCO file." for path in _json_files(root)[:1])
    raise NoObjectsFound(
        f"{data}: found no labelled objects.{strays} Expected COCO JSON, such as "
        "annotations/train.json or train/_annotations.coco.json; YOLO's data.yaml; or VOC's XML"
    )


def find_split(folder: Path, split: str) -> Split:
    """`split` is "train", "val" or "test"."""
    found = find_splits(folder)
    if split not in found:
        raise UserError(f"{folder}: found no {split} split, only {', '.join(found)}")
    return found[split]


def _coco(root: Path) -> dict[str, Split]:
    found = {}
    for split in SPLIT_NAMES:
        for annotations, images in ([n.format(split=split) for n in pair] for pair in _LAYOUTS):
            if (file := root / annotations).is_file():
                folders = filter(Path.is_dir, (root / images, root / "images" / images))
                folder = next(folders, None)
                found[split] = Split(file, folder) if folder else _with_images(file, root, split)
                break
    files = defaultdict(list)
    for file in _json_files(root):
        split = split_named_in(file.relative_to(root).as_posix()) or WHOLE
        if split not in found and _may_be_coco(file):
            files[split].append(file)
    if found or "train" in files:
        files.pop(WHOLE, None)  # such as the file that the splits were made from
    for split, (file, *others) in files.items():
        if not others:
            found[split] = _with_images(file, root, split)
        elif split != "test":
            raise UserError(
                f"{root}: both {file.relative_to(root)} and {others[0].relative_to(root)} could be "
                "its labels. Remove one, or name the right one: --data FILE.json"
            )
    return found


def _json_files(root: Path) -> list[Path]:
    patterns = ("*.[jJ][sS][oO][nN]", "*/*.[jJ][sS][oO][nN]", "*/annotations/*.json")
    return [
        file
        for pattern in patterns
        for file in sorted(root.glob(pattern))
        if all(map(is_data, file.relative_to(root).parts))
        and not file.name.startswith(_OTHER_TASKS)
        and file.is_file()
    ]


def _may_be_coco(file: Path) -> bool:
    """Rules out notes and lists of results. The reader explains what is wrong with the others."""
    try:
        with file.open("rb") as opened:
            start = opened.read(_SMALL_FILE_BYTES)
        document = json.loads(start)
    except OSError:
        return True
    except (ValueError, RecursionError):  # damaged, or longer than what was read
        return not start.lstrip().startswith(b"[")
    return isinstance(document, dict) and bool({"images", "annotations"} & document.keys())


def _with_images(file: Path, root: Path, split: str | None) -> Split:
    """Of the places where tools put the images, takes the first that holds most of them."""
    names = (file.stem.removeprefix("instances_"), *SPLIT_NAMES.get(split or "", ()))
    home = file.parents[file.parent.name.lower() == "annotations"]
    folders = [parent / name for name in names for parent in (home, home / "images")]
    folders += [file.parent, *(home / name for name in ("images", "data", "JPEGImages")), home]
    folders += [root / "images", root, *(path for path in sorted(home.iterdir()))]
    found = Split(file, home)
    try:
        probed = [image["file_name"] for image in found.parse().images[:_PROBED_IMAGES]]
    except UserError:
        return found  # whoever needs this split will be told
    folders = [path for path in dict.fromkeys(folders) if path.is_dir() and is_data(path.name)]

    def held(folder: Path) -> int:
        return sum(os.path.isfile(folder / name) for name in probed)  # noqa: PTH113

    def held_by_other_paths(folder: Path) -> int:
        return sum(path is not None for path in locate(probed, folder))

    for count in (held, held_by_other_paths):
        # Not simply the fullest: splits may use the same names, and one may have lost a few.
        if best := next((path for path in folders if 2 * count(path) > len(probed)), None):
            return replace(found, images=best)
    if folders and held(fullest := max(folders, key=held)):
        return replace(found, images=fullest)
    return found


def _yolo(root: Path) -> dict[str, Split]:
    files = [f for f in sorted(root.iterdir()) if f.suffix.lower() in YAML_SUFFIXES]
    files = [f for f in files if f.stem == "data"] or [f for f in files if is_data(f.name)]
    if len(files) > 1 and _has_label_texts(root):
        raise UserError(f"{root}: has several YAML files. Name the right one: --data FILE.yaml")
    if files and (files[0].stem == "data" or _has_label_texts(root)):
        return _from_yaml(files[0])
    names = next((root / name for name in NAME_LISTS if (root / name).is_file()), None)
    if names is None or not _has_label_texts(root):
        return {}
    folders = _split_folders(root, ("images/*", "*/images", "*")) or {WHOLE: root}
    return {
        split: Split(names, names.parent, os.path.relpath(folder, names.parent))
        for split, folder in folders.items()
    }


def _has_label_texts(root: Path) -> bool:
    stems = {image.stem for image in files_under(root, IMAGE_SUFFIXES)}
    return any(text.stem in stems for text in files_under(root, {".txt"}))


def _from_yaml(file: Path) -> dict[str, Split]:
    return {split: Split(file, file.parent, key) for split, key in yaml_splits(file).items()}


def _voc(root: Path) -> dict[str, Split]:
    if len(years := sorted(root.glob("VOC20??")) + sorted(root.glob("VOCdevkit/VOC20??"))) > 1:
        raise UserError(f"{root}: holds several sets. Name one, as in --data {years[0]}")
    root = years[0] if years else root
    lists = {
        split: file
        for split, names in SPLIT_NAMES.items()
        for name in (("trainval",) if split == "train" else ()) + names  # the last one wins
        if (file := root / "ImageSets/Main" / f"{name}.txt").is_file() and file.stat().st_size
    }
    if not (labels := files_under(root, {".xml"})):
        return {}
    holders = {parent for folder in {file.parent for file in labels} for parent in folder.parents}
    holders |= {file.parent for file in labels}
    parts = lists or _split_folders(root, ("*", "*/*"), holders) or {WHOLE: root}
    return {
        split: Split(root, root, path.relative_to(root).as_posix()) for split, path in parts.items()
    }


def _split_folders(
    root: Path, patterns: tuple[str, ...], among: set[Path] | None = None
) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder in (path for pattern in patterns for path in sorted(root.glob(pattern))):
        parts = folder.relative_to(root).parts
        split = split_named_in("/".join(parts))
        is_wanted = folder.is_dir() if among is None else folder in among
        if split and is_wanted and all(map(is_data, parts)):
            found.setdefault(split, folder)
    return found
