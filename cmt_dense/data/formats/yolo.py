"""YOLO's format: a text file of boxes or polygons for each image."""

import os
from pathlib import Path
from typing import Any

import yaml

from cmt_dense.data.files import (
    IMAGE_SUFFIXES,
    WHOLE,
    files_under,
    is_data,
    read_bytes,
    read_lines,
    split_folders,
    split_named_in,
    tails,
)
from cmt_dense.data.formats.base import Format, Place
from cmt_dense.data.labels.annotations import Record, number
from cmt_dense.data.labels.objects import UNUSABLE, CocoFile, from_document
from cmt_dense.data.media.images import Size, read_header
from cmt_dense.data.problems import Problem
from cmt_dense.errors import UserError

YAML_SUFFIXES = (".yaml", ".yml")
_NAME_LISTS = ("classes.txt", "obj.names", "labels/classes.txt")
_MOST_CLASSES = 100_000


def _find(root: Path) -> dict[str, Place]:
    if root.is_file():
        return _from_yaml(root) if root.suffix.lower() in YAML_SUFFIXES else {}
    files = [f for f in sorted(root.iterdir()) if f.suffix.lower() in YAML_SUFFIXES]
    files = [f for f in files if f.stem == "data"] or [f for f in files if is_data(f.name)]
    if len(files) > 1 and _has_label_texts(root):
        raise UserError(f"{root}: has several YAML files. Name the right one: --data FILE.yaml")
    if files and (files[0].stem == "data" or _has_label_texts(root)):
        return _from_yaml(files[0])
    names = next((root / name for name in _NAME_LISTS if (root / name).is_file()), None)
    if names is None or not _has_label_texts(root):
        return {}
    folders = split_folders(root, ("images/*", "*/images", "*")) or {WHOLE: root}
    return {
        split: Place(names, os.path.relpath(folder, names.parent), names.parent)
        for split, folder in folders.items()
    }


def _has_label_texts(root: Path) -> bool:
    stems = {image.stem for image in files_under(root, IMAGE_SUFFIXES)}
    return any(text.stem in stems for text in files_under(root, {".txt"}))


def _from_yaml(path: Path) -> dict[str, Place]:
    """Each split whose images are there. Roboflow lists all three in any case."""
    settings = _read_yaml(path)
    keys = {split: key for key in settings if (split := split_named_in(key)) and settings[key]}
    found = {
        split: Place(path, key, path.parent)
        for split, key in keys.items()
        if any(_resolve(path, settings, entry) for entry in _entries(path, settings, key))
    }
    if not found:
        listed = "; ".join(f"{key}: {settings[key]}" for key in keys.values())
        raise UserError(f"{path}: names no images that exist ({listed or 'it has no `train`'})")
    return found


def _read(path: Path, part: str) -> CocoFile:
    """`path` is data.yaml and `part` a key of it, or a list of names and a folder beside that."""
    if path.suffix.lower() in YAML_SUFFIXES:
        settings = _read_yaml(path)
        names, files = _names(path, settings), _listed_images(path, settings, part)
    else:
        settings = {}
        names = dict(enumerate(filter(None, read_lines(path))))
        files = files_under(Path(os.path.normpath(path.parent / part)), IMAGE_SUFFIXES)

    images: list[Record] = []
    annotations: list[Record] = []
    problems = []
    label_files = {file: _label_file(file) for file in files}
    for file, labels in label_files.items():
        try:
            width, height = size = read_header(file).displayed
            lines = read_lines(labels) if labels else []
        except UserError as error:
            problems.append(Problem("Files that cannot be read", str(error), fatal=True))
            continue
        name = os.path.relpath(file, path.parent)
        images.append({"id": len(images) + 1, "file_name": name, "width": width, "height": height})
        for row, line in enumerate(lines, 1):
            if line and not line.startswith("#"):
                origin = f"{labels}: line {row}"
                try:
                    found = _parse(line.split(), size, names, "kpt_shape" in settings)
                    annotations.append({**found, "image_id": len(images), "origin": origin})
                except ValueError as fault:
                    problems.append(Problem(UNUSABLE, f"{origin} {fault}", fatal=True))
    used = {labels for labels in label_files.values() if labels}
    if not any(each.endswith(".txt") for each in map(str, _entries(path, settings, part))):
        problems += _orphans(used, path)
    categories = [{"id": key, "name": name} for key, name in names.items()]
    document = {"images": images, "annotations": annotations, "categories": categories}
    return from_document(path, document, problems)


def _parse(words: list[str], size: Size, names: dict[int, str], has_keypoints: bool) -> Record:
    label, *values = (number(word, "value") for word in (words[:5] if has_keypoints else words))
    if label not in names:
        raise ValueError(f"has class {label:g}, which is not among the {len(names)} names")
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"has {len(values)} numbers after its class; a box has 4, and a polygon 6, 8 or more"
        )
    if max(values) > 2:
        raise ValueError(f"holds {max(values):g}, but YOLO's values are fractions of the image")
    points = [value * size[position % 2] for position, value in enumerate(values)]
    if len(points) > 4:
        return {"category_id": int(label), "segmentation": [points]}
    x, y, width, height = points
    return {"category_id": int(label), "bbox": [x - width / 2, y - height / 2, width, height]}


def _label_file(image: Path) -> Path | None:
    """In labels/ for the last images/ on its path, or else beside it."""
    parts = image.with_suffix(".txt").parts
    candidates = [
        Path(*parts[:position], "labels", *parts[position + 1 :])
        for position, part in enumerate(parts)
        if part == "images"
    ]
    return next((path for path in (*candidates[-1:], Path(*parts)) if path.is_file()), None)


def _orphans(used: set[Path], names: Path) -> list[Problem]:
    folders = {path.parent for path in used}
    beside = {path for folder in folders for path in folder.glob("[!.]*.txt")}
    return [
        Problem("Label files without an image, skipped", str(path))
        for path in sorted(beside - used)
        if path.name != "classes.txt" and path != names
    ]


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        # Every scalar stays text, so classes named `no` and `007` keep their names.
        settings = yaml.load(read_bytes(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path}: not readable as YAML ({cause})") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path}: not a YOLO data file, which maps `train`, `val` and `names`")
    return settings


def _names(path: Path, settings: dict[str, Any]) -> dict[int, str]:
    names, count = settings.get("names"), str(settings.get("nc", ""))
    if not names and count.isdecimal() and int(count) <= _MOST_CLASSES:
        names = [str(label) for label in range(int(count))]
    if isinstance(names, list):
        names = {str(label): name for label, name in enumerate(names)}
    if not (
        isinstance(names, dict)
        and all(key.isdecimal() and isinstance(name, str) for key, name in names.items())
    ):
        raise UserError(f"{path}: `names` must list the classes, or map their numbers to them")
    if count.isdecimal() and int(count) != len(names):
        raise UserError(f"{path}: `nc` is {count}, but `names` has {len(names)} classes")
    return {int(key): name for key, name in names.items()}


def _entries(path: Path, settings: dict[str, Any], key: str) -> list[str]:
    entries = settings.get(key, [])
    entries = entries if isinstance(entries, list) else [entries]
    if not all(isinstance(entry, str) for entry in entries):
        raise UserError(f"{path}: `{key}` must be a path, or a list of paths")
    return entries


def _listed_images(path: Path, settings: dict[str, Any], key: str) -> list[Path]:
    images = []
    for entry in _entries(path, settings, key):
        found = _resolve(path, settings, entry)
        if found is None:
            raise UserError(f"{path}: `{key}` names {entry}, which does not exist")
        if found.is_dir():
            images += files_under(found, IMAGE_SUFFIXES)
            continue
        for line in filter(None, read_lines(found)):
            # A missing image is reported with the unreadable ones.
            images.append(_resolve(found, settings, line) or found.parent / line)
    return list(dict.fromkeys(images))


def _resolve(source: Path, settings: dict[str, Any], entry: str) -> Path | None:
    """Roboflow puts a needless ../ in front, and other tools the path on their own machine."""
    entry, root = entry.replace("\\", "/"), str(settings.get("path", "")).replace("\\", "/")
    candidates = [entry.removeprefix("../"), f"{root or '.'}/{entry}", entry, *tails(entry)]
    paths = (Path(os.path.normpath(source.parent / candidate)) for candidate in candidates)
    return next(filter(os.path.exists, paths), None)


FORMAT = Format("YOLO", "YOLO's data.yaml", _find, _read, is_implied=True)
