"""Reads a COCO annotation file. Training and evaluation both see it through this one reader."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cmt_dense.errors import UserError

Record = dict[str, Any]


@dataclass(frozen=True)
class CocoFile:
    path: Path
    images: list[Record]
    annotations: list[Record]
    category_ids: dict[str, int]  # by name, in order of id
    skipped: list[str]  # one line for each annotation that was left out

    def labelled_classes(self) -> list[str]:
        used = {annotation["category_id"] for annotation in self.annotations}
        return [name for name, number in self.category_ids.items() if number in used]


def read_coco(path: Path, masks: bool = False) -> CocoFile:
    """The file, with defaults filled in. With `masks`, every annotation returned has one."""
    document = _read_json(path)
    images = _records(path, document, "images", ("id", "file_name", "width", "height"))
    if not images:
        raise UserError(f"{path}: lists no images")
    images_by_id = {image["id"]: image for image in images}
    if len(images_by_id) < len(images):
        raise UserError(f"{path}: two images have the same id")
    for image in images:
        if not (_is_number(image["width"]) and _is_number(image["height"])):
            raise UserError(f"{path}: image {image['id']!r} has a size that is not two numbers")
        image["file_name"] = str(image["file_name"]).replace("\\", "/")

    if not document.get("categories"):
        raise UserError(f"{path}: lists no categories, so no annotation has a category")
    categories = _records(path, document, "categories", ("id", "name"))
    if not all(_is_number(category["id"]) for category in categories):
        raise UserError(f"{path}: category ids must be numbers")
    names = {c["id"]: str(c["name"]) for c in sorted(categories, key=lambda c: c["id"])}
    # Categories of one name are one class.
    category_ids = {name: number for number, name in names.items()}

    document.setdefault("annotations", [])  # a test set has none
    listed = _records(path, document, "annotations", ("image_id", "category_id", "bbox"))
    if masks and listed and not any(annotation.get("segmentation") for annotation in listed):
        raise UserError(
            f"{path}: has boxes but no masks. Use a config for boxes, such as RetinaNet"
        )

    annotations: list[Record] = []
    skipped = []
    for position, annotation in enumerate(listed):
        if fault := _fault(annotation, images_by_id, names):
            raise UserError(f"{path}: annotations[{position}] {fault}")
        image = images_by_id[annotation["image_id"]]
        _drop_short_polygons(annotation)
        if reason := _reason_to_skip(annotation, image, masks):
            skipped.append(f"{reason} in {image['file_name']}")
            continue
        annotation.update(
            id=len(annotations) + 1,  # pycocotools reads an id of 0 as "not matched"
            category_id=category_ids[names[annotation["category_id"]]],
            area=annotation.get("area") or annotation["bbox"][2] * annotation["bbox"][3],
            iscrowd=annotation.get("iscrowd") or 0,
        )
        annotations.append(annotation)
    return CocoFile(path, images, annotations, category_ids, skipped)


def _read_json(path: Path) -> Record:
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(
            f"{path}: no such annotation file. Name your data with --data DIR"
        ) from None
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: not readable as JSON ({error})") from error
    if not isinstance(document, dict):
        raise UserError(f"{path}: not a COCO annotation file, which is one JSON object")
    return document


def _records(path: Path, document: Record, section: str, keys: tuple[str, ...]) -> list[Record]:
    records = document.get(section)
    if not isinstance(records, list):
        raise UserError(f"{path}: not a COCO annotation file: it has no list of {section!r}")
    for position, record in enumerate(records):
        for key in keys:
            if not isinstance(record, dict) or record.get(key) is None:
                raise UserError(f"{path}: {section}[{position}] has no {key!r}")
    return records


def _fault(annotation: Record, images: dict[Any, Record], names: dict[int, str]) -> str | None:
    box = annotation["bbox"]
    if annotation["image_id"] not in images:
        return f"has image_id {annotation['image_id']!r}, which no image has"
    if annotation["category_id"] not in names:
        return f"has category_id {annotation['category_id']!r}, which no category has"
    if not (isinstance(box, list) and len(box) == 4 and all(map(_is_number, box))):
        return f"has the bbox {box!r}, not the four numbers [x, y, width, height]"
    return None


def _drop_short_polygons(annotation: Record) -> None:
    polygons = annotation.get("segmentation")
    if isinstance(polygons, list):
        annotation["segmentation"] = [p for p in polygons if isinstance(p, list) and len(p) >= 6]


def _reason_to_skip(annotation: Record, image: Record, masks: bool) -> str | None:
    x, y, width, height = annotation["bbox"]
    if width <= 0 or height <= 0:
        return "a box of zero size"
    if x >= image["width"] or y >= image["height"] or x + width <= 0 or y + height <= 0:
        return "a box outside the image"
    if masks and not annotation.get("segmentation"):
        return "an object with no mask of three points or more"
    return None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
