"""COCO's format: a JSON file for each split, laid out as labelling tools do it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from cmt_dense.data.cache import once
from cmt_dense.data.files import locate
from cmt_dense.data.formats import labelme
from cmt_dense.data.formats.base import Format, Found, Place, found_in, read_json
from cmt_dense.data.formats.unsupported import format_of, resembles_coco
from cmt_dense.data.labels.collector import box_around, turned_box
from cmt_dense.data.labels.objects import (
    EDGE_TOLERANCE,
    UNLABELLED,
    CocoFile,
    from_document,
    number,
)
from cmt_dense.data.names import WHOLE
from cmt_dense.data.problems import Problem
from cmt_dense.data.tree import Tree
from cmt_dense.errors import UserError
from cmt_dense.files import HEAD_BYTES, head
from cmt_dense.media.images import read_header
from cmt_dense.structures import Record

# In an annotations/ folder, the first of these wins over any other file of its split.
_USUAL = {"instances_{}2017.json": "{}2017", "instances_{}.json": "{}", "{}.json": "{}"}
_OTHER_TASKS = ("captions_", "image_info_", "panoptic_", "person_keypoints_", "stuff_")
_LISTS = re.compile(r'"(images|annotations)"\s*:\s*\[\s*[{\]]')
_UNCROWDED = "Masks that are marked as crowds, as CVAT marks every brush mask, read as objects"


def _find(tree: Tree) -> Iterator[Found]:
    files = [file for file in tree.labels({".json"}) if _is_coco(tree, file)]
    for file in files:
        split = tree.split_of(file)
        usual = {file.with_name(k.format(split)): v.format(split) for k, v in _USUAL.items()}
        is_nested = file.parent.name == "annotations" and not tree.only
        first = next((path for path in usual if is_nested and path.is_file()), None)
        if file.name.startswith(_OTHER_TASKS) and not tree.only:
            yield Found(Place(file, None, file.parent), passed_over="holds another of COCO's tasks")
        elif first not in (None, file):
            reason = f"{first.name} is read for {split}. To read both, name this one in --data too"
            yield Found(Place(file, None, file.parent), passed_over=reason)
        elif first and (folder := _usual_folder(file.parents[1], usual[first])):
            yield Found(Place(file, None, folder), split, file.parent)  # without parsing it
        else:
            yield found_in(tree, file, lambda file=file: _names(_document(file)))  # type: ignore[misc]


def _is_coco(tree: Tree, file: Path) -> bool:
    """Whether a JSON file is meant as COCO labels, and is not notes or a list of results.

    A malformed file passes, so that the reader can explain what is wrong with it.
    """
    start = head(file)
    if start.startswith("[") or labelme.is_labelme(tree, file):
        return False
    if not _LISTS.search(start) and format_of(file):
        return False
    if _LISTS.search(start) or tree.only:
        return not resembles_coco(start)
    if start and file.stat().st_size > HEAD_BYTES:
        # Licences or categories may fill the whole of `start`.
        return bool(re.search(r'"(licenses|categories|info)"\s*:', start))
    is_cut_short = not start.rstrip().endswith("}")
    return is_cut_short and (tree.split_of(file) != WHOLE or "annotations" in file.as_posix())


def _usual_folder(home: Path, name: str) -> Path | None:
    return next(filter(Path.is_dir, (home / name, home / "images" / name)), None)


def _document(path: Path) -> Record:
    if not path.exists():
        raise UserError(f"{path}: no such annotation file. Name your data with --data DIR")
    if not isinstance(document := once(("document", path), lambda: read_json(path)), dict):
        raise UserError(f"{path}: not a COCO annotation file, which is one JSON object")
    return document


def _dicts(document: Record, section: str) -> list[Record]:
    """Returns a section's JSON objects. `from_document` reports anything malformed."""
    listed = document.get(section)
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _names(document: Record) -> list[str]:
    return [str(each.get("file_name")).replace("\\", "/") for each in _dicts(document, "images")]


def _read(place: Place) -> CocoFile:
    def read() -> CocoFile:
        document = _document(place.path)
        _fill_sizes(place, document)
        _turn_sizes(place, document)
        return from_document(place.path, document, _undo_cvat(place.path, document))

    # Cached by the file alone, since a metric's stored config names no folder of images.
    return once(("coco", place.path), read)


def _fill_sizes(place: Place, document: Record) -> None:
    """Reads missing sizes from the images. Label Studio writes null for those nobody opened."""
    if all(image.get("width") and image.get("height") for image in _dicts(document, "images")):
        return
    used = {str(each.get("image_id")) for each in _dicts(document, "annotations")}
    has_sizes = any(image.get("width") for image in _dicts(document, "images"))
    for image, name in zip(_dicts(document, "images"), _names(document), strict=True):
        if not (image.get("width") and image.get("height")) and image.get("file_name"):
            if (file := locate([name], place.images)[0]) is None:
                raise UserError(
                    f"{place.path}: gives no width and height for {name}, which is not in "
                    f"{place.images}"
                )
            image["width"], image["height"] = read_header(file).displayed
            if has_sizes and str(image.get("id")) not in used:
                image[UNLABELLED] = True


def _turn_sizes(place: Place, document: Record) -> None:
    """Gives a photo its displayed size if it was labelled as displayed, but has its stored size.

    Label Studio writes that. For other tools, a box that fits only the turned photo shows it.
    """
    info = document.get("info")
    is_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    reaches: dict[str, tuple[float, float]] = {}
    for each in _dicts(document, "annotations"):
        with suppress(KeyError, TypeError, ValueError):  # `from_document` reports these
            x, y, width, height = map(float, each["bbox"])
            right, bottom = reaches.get(key := str(each["image_id"]), (0, 0))
            reaches[key] = max(right, x + width), max(bottom, y + height)
    for image, name in zip(_dicts(document, "images"), _names(document), strict=True):
        with suppress(KeyError, TypeError, ValueError, UserError):
            width, height = float(image["width"]), float(image["height"])
            right, bottom = reaches.get(str(image["id"]), (0, 0))
            fits, fits_turned = (
                max(right - across, bottom - down) <= EDGE_TOLERANCE
                for across, down in ((width, height), (height, width))
            )
            if (
                fits_turned
                and (is_studio or not fits)
                and (file := locate([name], place.images)[0])
            ):
                header = read_header(file)
                if header.stored == (width, height):
                    image["width"], image["height"] = header.displayed


def _undo_cvat(path: Path, document: Record) -> list[Problem]:
    """Applies the rotation that CVAT keeps in an attribute, and clears brush masks' `iscrowd`."""
    annotations = _dicts(document, "annotations")
    uncrowded = 0
    only_crowds = all(each.get("iscrowd") in (1, "1") for each in annotations)
    for annotation in annotations:
        attributes: Any = annotation.get("attributes")
        attributes = attributes if isinstance(attributes, dict) else {}
        mask = annotation.get("segmentation")
        is_brush = "occluded" in attributes and not attributes.get("is_crowd")
        if annotation.get("iscrowd") and isinstance(mask, dict) and (is_brush or only_crowds):
            annotation["iscrowd"] = 0
            uncrowded = uncrowded + 1
        if attributes.get("rotation") and not mask:
            try:
                x, y, width, height = (number(value, "bbox") for value in annotation["bbox"])
                angle = number(attributes["rotation"], "rotation")
            except (KeyError, TypeError, ValueError):
                continue
            annotation["bbox"] = box_around(turned_box(x, y, x + width, y + height, angle))
            annotation["area"] = 0
            attributes["angle"] = attributes.pop("rotation")  # so that it is applied once
    return [Problem(_UNCROWDED, f"{path}: {uncrowded} of them")] if uncrowded else []


FORMAT = Format("COCO", "coco", _find, _read, is_implied=True)
