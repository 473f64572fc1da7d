"""COCO's format: a JSON file for each split, laid out as labelling tools do it."""

import json
import os
from collections import defaultdict
from pathlib import Path

from cmt_dense.data.files import (
    MAX_COCO_BYTES,
    SPLIT_NAMES,
    WHOLE,
    is_data,
    locate,
    read_bytes,
    split_named_in,
)
from cmt_dense.data.formats.base import Format, Place
from cmt_dense.data.formats.yolo import YAML_SUFFIXES
from cmt_dense.data.labels.objects import CocoFile, from_document
from cmt_dense.errors import UserError

# (annotation file, image folder), in order of preference. They win over any other file.
_LAYOUTS = [
    ("annotations/instances_{split}2017.json", "{split}2017"),
    ("annotations/instances_{split}.json", "{split}"),
    ("annotations/{split}.json", "{split}"),
]
_OTHER_TASKS = ("captions_", "image_info_", "panoptic_", "person_keypoints_", "stuff_")
_SMALL_FILE_BYTES = 2**20
_PROBED_IMAGES = 200


def _find(root: Path) -> dict[str, Place]:
    if root.is_file():
        if root.suffix.lower() in YAML_SUFFIXES:
            return {}
        is_nested = root.parent.name.lower() == "annotations"
        return {WHOLE: _with_images(root, root.parents[is_nested], split_named_in(root.stem))}
    found = {}
    for split in SPLIT_NAMES:
        for annotations, images in ([n.format(split=split) for n in pair] for pair in _LAYOUTS):
            if (file := root / annotations).is_file():
                folders = filter(Path.is_dir, (root / images, root / "images" / images))
                folder = next(folders, None)
                found[split] = (
                    Place(file, None, folder) if folder else _with_images(file, root, split)
                )
                break
    files = defaultdict(list)
    for file in json_files(root):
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


def json_files(root: Path) -> list[Path]:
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


def _with_images(file: Path, root: Path, split: str | None) -> Place:
    """Of the places where tools put the images, takes the first that holds most of them."""
    names = (file.stem.removeprefix("instances_"), *SPLIT_NAMES.get(split or "", ()))
    home = file.parents[file.parent.name.lower() == "annotations"]
    folders = [parent / name for name in names for parent in (home, home / "images")]
    folders += [file.parent, *(home / name for name in ("images", "data", "JPEGImages")), home]
    folders += [root / "images", root, *(path for path in sorted(home.iterdir()))]
    found = Place(file, None, home)
    try:
        probed = [image["file_name"] for image in FORMAT.parse(file, None).images[:_PROBED_IMAGES]]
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
            return found._replace(images=best)
    if folders and held(fullest := max(folders, key=held)):
        return found._replace(images=fullest)
    return found


def _read(path: Path, part: None) -> CocoFile:
    if not path.exists():
        raise UserError(f"{path}: no such annotation file. Name your data with --data DIR")
    try:
        document = json.loads(read_bytes(path, MAX_COCO_BYTES))
    except UserError:
        raise
    except MemoryError:
        raise UserError(
            f"{path}: too large for the memory that is free. Reading takes about six times its size"
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not readable as JSON ({error})") from error
    if not isinstance(document, dict):
        raise UserError(f"{path}: not a COCO annotation file, which is one JSON object")
    return from_document(path, document)


_EXPECTED = "COCO JSON, such as annotations/train.json or train/_annotations.coco.json"
FORMAT = Format("COCO", _EXPECTED, _find, _read, is_implied=True)
