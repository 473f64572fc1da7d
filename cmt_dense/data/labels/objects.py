"""Objects in COCO's form, which every format is read into, and the mending of bad ones."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import mul
from pathlib import Path
from typing import Any, Self

from pycocotools import mask as rle

from cmt_dense.data.names import class_name, match_class
from cmt_dense.data.problems import Problem
from cmt_dense.errors import UserError
from cmt_dense.structures import Record, Sample, compressed

UNLABELLED = "is_unlabelled"  # marks an image that has no objects, and may never have been opened
NO_LABELS = "Images that nobody may have labelled, taken to show nothing"
ZERO_SIZE = "Boxes of zero size, skipped"
OUTSIDE = "Boxes outside their image, skipped"
CLIPPED = "Boxes that cross their image's edge, clipped"
BAD_POLYGON = "Polygons of under three points, or of odd length, skipped"

# Rounding puts many of COCO's own boxes a little past the edge. Clipping those would move its AP.
EDGE_TOLERANCE = 1
_FARTHEST = 1e7  # pycocotools takes memory for each pixel of an outline

UNUSABLE = "Annotations that cannot be read"
_NO_MASK = "Objects without a mask, learned as filled boxes and left out of the mask score"
SCORED = "Objects with a score, as a model's predictions have, all read as labels"
_FIELDS = {"id", "image_id", "category_id", "bbox", "segmentation", "area", "iscrowd", "ignore"}
_FIELDS |= {"attributes", "origin", "is_region", "is_crowd", "width", "height", "num_keypoints"}
_FEWEST_TO_JUDGE = 10
_MOSTLY = 0.9


def mend(annotation: Record, width: int, height: int) -> tuple[bool, list[str]]:
    """Mends an annotation in place. Returns whether to keep it, and its kinds of problem.

    Raises ValueError for a fault that leaves its meaning unknown.
    """
    kinds = []
    mask = annotation.get("segmentation")
    if isinstance(mask, dict):
        _check_run_lengths(mask, width, height)
    elif mask:
        polygons = _polygons(mask)
        mask = annotation["segmentation"] = [p for p in polygons if len(p) >= 6 and len(p) % 2 == 0]
        if len(mask) < len(polygons):
            kinds.append(BAD_POLYGON)
        if not mask and not annotation.get("bbox"):
            return False, kinds

    x, y, across, down = annotation["bbox"] = _box(annotation.get("bbox"), mask)
    if across <= 0 or down <= 0:
        return False, [ZERO_SIZE]
    right = x + across
    bottom = y + down
    if x >= width or y >= height or right <= 0 or bottom <= 0:
        return False, [OUTSIDE]
    area = number(annotation.get("area") or 0, "area")
    if area <= 0:
        area = _mask_area(mask) or across * down
    if min(x, y, width - right, height - bottom) < -EDGE_TOLERANCE:
        x, y = max(x, 0), max(y, 0)
        across = min(right, width) - x
        down = min(bottom, height) - y
        annotation["bbox"] = [x, y, across, down]
        area = min(area, across * down)
        kinds.append(CLIPPED)
    annotation["area"] = area
    is_crowd = number(annotation.get("iscrowd") or 0, "iscrowd") != 0
    annotation["iscrowd"] = int(is_crowd or annotation.pop("ignore", 0) in (1, "1"))
    return True, kinds


def extras_of(annotation: Record) -> list[str]:
    """Returns the names of what an annotation says besides its class, box and mask."""
    attributes = annotation.get("attributes")
    said = annotation | (attributes if isinstance(attributes, dict) else {})
    return [name for name in said.keys() - _FIELDS if said[name]]


def number(value: Any, field: str) -> float:
    """Returns `value` as a finite float. Accepts strings, as some tools write numbers so."""
    try:
        if math.isfinite(parsed := float(value)):
            return parsed
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"has the {field} {value!r:.60}, which is not a number")


def _numbers(values: Any, field: str) -> list[float]:
    try:
        # One call that tests type, finiteness and range: this runs a million times on COCO.
        if math.hypot(*values) < _FARTHEST:
            return values
    except (TypeError, OverflowError):
        pass
    if not isinstance(values, list):
        raise ValueError(f"has the {field} {values!r:.60}, which is not a list of numbers")
    values = [number(value, f"{field} value") for value in values]
    if math.hypot(*values) >= _FARTHEST:
        raise ValueError(f"has a {field} that reaches {max(values, key=abs):g}")
    return values


def _polygons(mask: Any) -> list[list[float]]:
    is_nested = isinstance(mask, list) and isinstance(mask[0], list)
    return [_numbers(polygon, "polygon") for polygon in (mask if is_nested else [mask])]


def _box(box: Any, mask: Any) -> list[float]:
    if not box and isinstance(mask, dict):
        return rle.toBbox(compressed(mask)).tolist()
    if not box and mask:
        xs, ys = ([value for polygon in mask for value in polygon[axis::2]] for axis in (0, 1))
        return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError(f"has the bbox {box!r:.60}, not the four numbers [x, y, width, height]")
    return _numbers(box, "bbox")


def _check_run_lengths(mask: Record, width: int, height: int) -> None:
    counts = mask.get("counts")
    if mask.get("size") != [height, width]:
        raise ValueError(
            f"has an RLE mask of size {mask.get('size')!r:.60}, not its image's {[height, width]}"
        )
    mask["size"] = [height, width]  # as integers
    if isinstance(counts, list):
        is_valid = all(isinstance(run, int) and run >= 0 for run in counts)
        is_valid = is_valid and sum(counts) == width * height
    else:
        # COCO's alphabet runs from "0" to "o", and each number ends on a letter before "P".
        is_valid = isinstance(counts, str) and "0" <= counts[-1:] < "P"
        is_valid = is_valid and min(str(counts)) >= "0" and max(str(counts)) <= "o"
    if not is_valid:
        raise ValueError("has an RLE mask whose counts are damaged")


def _mask_area(mask: Any) -> float:
    if isinstance(mask, dict):
        return float(rle.area(compressed(mask)))
    twice = 0.0
    for polygon in mask or ():
        xs, ys = polygon[::2], polygon[1::2]
        twice += abs(sum(map(mul, xs, ys[1:] + ys[:1])) - sum(map(mul, ys, xs[1:] + xs[:1])))
    return twice / 2


@dataclass(frozen=True)
class CocoFile:
    path: Path
    images: list[Record]
    annotations: list[Record]
    category_ids: dict[str, int]  # by name, in order of id
    problems: list[Problem] = field(default_factory=list)
    sources: tuple[Path, ...] = field(default=(), compare=False)  # the label files that were read

    def labelled_classes(self) -> list[str]:
        used = {annotation["category_id"] for annotation in self.annotations}
        return [name for name, number in self.category_ids.items() if number in used]

    def has_masks(self) -> bool:
        return any(annotation.get("segmentation") for annotation in self.annotations)

    def id_of(self, name: str) -> int | None:
        known = match_class(class_name(name), self.category_ids)
        return None if known is None else self.category_ids[known]

    def is_nameless(self) -> bool:
        """Whether the classes have only numbers, as in YOLO without a file of names."""
        names = self.category_ids
        return bool(names) and all(name == str(number) for name, number in names.items())

    def count(self) -> int:
        """Returns the number of objects. Ignored regions, stored once per class, do not count."""
        return sum("is_region" not in annotation for annotation in self.annotations)

    def is_mostly_masks(self) -> bool:
        """Whether so many objects have masks that a mask model suits them."""
        masks = sum(bool(annotation.get("segmentation")) for annotation in self.annotations)
        return masks > _MOSTLY * len(self.annotations)

    def fullest(self, view: Callable[[Record], Hashable]) -> int:
        """Returns the most objects that share one value of `view`, such as their image."""
        counts = Counter(view(each) for each in self.annotations if not each["iscrowd"])
        return max(counts.values(), default=0)

    def with_masks(self) -> Self:
        """Returns a copy in which an object without a mask has its box as one, and `is_box`."""
        if self.annotations and not self.has_masks():
            raise UserError(
                f"{self.path}: has boxes but no masks. Use a config for boxes, such as RetinaNet"
            )
        names = {image["id"]: image["file_name"] for image in self.images}
        annotations = []
        problems = list(self.problems)
        for each in self.annotations:
            if not each.get("segmentation"):
                x, y, width, height = each["bbox"]
                corners = [x, y, x + width, y, x + width, y + height, x, y + height]
                each = each | {"segmentation": [corners], "is_box": True}
                if not each["iscrowd"]:
                    place = f"{self.path}: an object"
                    problems.append(_problem(_NO_MASK, place, names[each["image_id"]], each))
            annotations.append(each)
        return replace(self, annotations=annotations, problems=problems)

    def only(self, is_wanted: Callable[[str], bool]) -> Self:
        """Returns a copy with only the images whose `file_name` is wanted, and their labels."""
        images = [image for image in self.images if is_wanted(image["file_name"])]
        ids = {image["id"] for image in images}
        problems = [p for p in self.problems if p.image is None or is_wanted(p.image)]
        annotations = [each for each in self.annotations if each["image_id"] in ids]
        return replace(self, images=images, annotations=annotations, problems=problems)

    def samples(self, classes: Sequence[str], files: Iterable[Path]) -> list[Sample]:
        """Returns a sample for each image and its file. Objects of other classes are left out."""
        matches = ((key, match_class(name, classes)) for name, key in self.category_ids.items())
        labels = {key: classes.index(name) for key, name in matches if name is not None}
        objects = defaultdict(list)
        for each in self.annotations:
            if each["category_id"] in labels:
                objects[each["image_id"]].append(
                    {**each, "category_id": labels[each["category_id"]]}
                )
        return [
            Sample(file, (image["width"], image["height"]), objects[image["id"]].copy)
            for image, file in zip(self.images, files, strict=True)
        ]


def from_document(path: Path, document: Record, problems: Iterable[Problem] = ()) -> CocoFile:
    """Builds a `CocoFile` from a COCO document, which it validates and mends in place.

    An annotation's optional `origin` says where it was written, for use in messages.
    """
    problems = list(problems)
    images = _images(path, document)
    if not images:
        raise UserError(f"{path}: lists no images")
    names = _categories(path, document)
    # Categories of one name are one class.
    category_ids = {name: number for number, name in names.items()}
    classes = {str(number): category_ids[name] for number, name in names.items()}

    document.setdefault("annotations", [])  # a test set has none
    listed = _records(path, document, "annotations", ())
    could_be_corners = len(listed) >= _FEWEST_TO_JUDGE and all(
        "origin" not in each
        and _reads_as_corners(each.get("bbox"), images.get(str(each.get("image_id"))))
        for each in listed
    )
    annotations: list[Record] = []
    for position, annotation in enumerate(listed):
        try:
            image = _referred(annotation, "image", images)
            category = _referred(annotation, "category", classes)
            is_kept, kinds = mend(annotation, image["width"], image["height"])
        except ValueError as fault:
            place = annotation.get("origin") or f"{path}: annotations[{position}]"
            problems.append(Problem(UNUSABLE, f"{place} {fault}", fatal=True))
            continue
        for kind in kinds:
            place = f"{path}: annotations[{position}]"
            problems.append(_problem(kind, place, image["file_name"], annotation))
        if not is_kept:
            continue
        annotations.append(annotation)
        # pycocotools reads an id of 0 as "not matched".
        annotation.update(id=len(annotations), image_id=image["id"], category_id=category)

    bare = (image["file_name"] for image in images.values() if UNLABELLED in image)
    problems += [Problem(NO_LABELS, f"{path}: {name}", image=name) for name in bare]
    with_more = (each for each in annotations if "score" in each or "attributes" in each)
    if scored := [each for each in with_more if "score" in extras_of(each)]:
        place = scored[0].get("origin") or f"{path}: an annotation"
        problems.append(Problem(SCORED, f"{place}, and {len(scored) - 1} more"))
    if len(annotations) >= _FEWEST_TO_JUDGE and all(max(a["bbox"]) <= 1 for a in annotations):
        raise UserError(f"{path}: its boxes are fractions of the image, where pixels are expected")
    if could_be_corners and sum(p.kind in (CLIPPED, OUTSIDE) for p in problems) > len(listed) / 5:
        raise UserError(
            f"{path}: its boxes read as [left, top, right, bottom], and many leave the image. "
            "COCO's are [x, y, width, height]"
        )
    return CocoFile(path, list(images.values()), annotations, category_ids, problems, (path,))


def _images(path: Path, document: Record) -> dict[str, Record]:
    """Returns the images by `str(id)`: some tools write 7 in one list and "7" in the other."""
    listed = _records(path, document, "images", ("id", "file_name", "width", "height"))
    images = {str(image["id"]): image for image in listed}
    if len(images) < len(listed):
        twice = next(image for image in listed if images[str(image["id"])] is not image)
        raise UserError(f"{path}: two images have the same id, {twice['id']!r}")
    has_numeric_ids = all(isinstance(image["id"], int) for image in listed)
    for key, image in images.items():
        try:
            width, height = (round(number(image[side], side)) for side in ("width", "height"))
        except ValueError as fault:
            raise UserError(f"{path}: image {image['id']!r} {fault}") from None
        name = str(image["file_name"]).replace("\\", "/")
        image.update(file_name=name, width=width, height=height)
        if not has_numeric_ids:
            image["id"] = key  # pycocotools sorts them
    return images


def _categories(path: Path, document: Record) -> dict[int, str]:
    if not document.get("categories"):
        raise UserError(f"{path}: lists no categories, so no annotation has a category")
    names: dict[int, str] = {}
    for category in _records(path, document, "categories", ("id", "name")):
        try:
            key = round(number(category["id"], "id"))
        except ValueError as fault:
            raise UserError(f"{path}: category {category['name']!r} {fault}") from None
        name = class_name(category["name"]) or str(key)
        if names.setdefault(key, name) != name:
            raise UserError(f"{path}: {names[key]!r} and {name!r} both have id {key}")
    return dict(sorted(names.items()))


def _records(path: Path, document: Record, section: str, keys: tuple[str, ...]) -> list[Record]:
    records = document.get(section)
    if not isinstance(records, list):
        raise UserError(f"{path}: not a COCO annotation file: it has no list of {section!r}")
    for position, record in enumerate(records):
        if not isinstance(record, dict):
            raise UserError(f"{path}: {section}[{position}] is not a JSON object")
        for key in keys:
            if record.get(key) is None:
                raise UserError(f"{path}: {section}[{position}] has no {key!r}")
    return records


def _referred(annotation: Record, what: str, records: dict[str, Any]) -> Any:
    key = annotation.get(f"{what}_id")
    found = records.get(str(key))
    if found is None:
        found = records.get(str(key).removesuffix(".0"))  # pandas writes 7 as 7.0
    if found is None:
        missing = f"has no '{what}_id'"
        raise ValueError(missing if key is None else f"has {what}_id {key!r}, which no {what} has")
    return found


def _reads_as_corners(box: Any, image: Record | None) -> bool:
    try:
        left, top, right, bottom = box
        return bool(image and left < right <= image["width"] and top < bottom <= image["height"])
    except (TypeError, ValueError):
        return False


def _problem(kind: str, place: str, image: str, annotation: Record) -> Problem:
    place = annotation.get("origin") or f"{place} in {image}"
    box = ", ".join(f"{value:g}" for value in annotation.get("bbox") or ())
    return Problem(kind, f"{place}, at [{box}]" if box else place, image=image)
