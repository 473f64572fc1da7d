"""Objects in COCO's form, which every format is read into. Training and evaluation share it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from cmt_dense.data.labels.annotations import CLIPPED, OUTSIDE, Record, mend, number
from cmt_dense.data.names import class_name, match_class
from cmt_dense.data.problems import Problem
from cmt_dense.errors import UserError

UNUSABLE = "Annotations that cannot be read"
_NO_MASK = "Objects without a mask, skipped"
_FEWEST_TO_JUDGE = 10
_MOSTLY = 0.9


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
        """Whether its classes have numbers alone, as in YOLO without a file of names."""
        names = self.category_ids
        return bool(names) and all(name == str(number) for name, number in names.items())

    def count(self) -> int:
        """Its objects. A region that is ignored stands once for each class, and is none."""
        return sum("is_region" not in annotation for annotation in self.annotations)

    def is_mostly_masks(self) -> bool:
        """Whether a model of masks would lose next to nothing."""
        masks = sum(bool(annotation.get("segmentation")) for annotation in self.annotations)
        return masks > _MOSTLY * len(self.annotations)

    def with_masks(self) -> Self:
        """Without the objects that have no mask."""
        kept = [annotation for annotation in self.annotations if annotation.get("segmentation")]
        if self.annotations and not kept:
            raise UserError(
                f"{self.path}: has boxes but no masks. Use a config for boxes, such as RetinaNet"
            )
        names = {image["id"]: image["file_name"] for image in self.images}
        problems = [
            _problem(_NO_MASK, f"{self.path}: an object", names[annotation["image_id"]], annotation)
            for annotation in self.annotations
            if not annotation.get("segmentation")
        ]
        return replace(self, annotations=kept, problems=self.problems + problems)

    def only(self, is_wanted: Callable[[str], bool]) -> Self:
        """The part about the images whose `file_name` is wanted."""
        images = [image for image in self.images if is_wanted(image["file_name"])]
        ids = {image["id"] for image in images}
        problems = [p for p in self.problems if p.image is None or is_wanted(p.image)]
        annotations = [each for each in self.annotations if each["image_id"] in ids]
        return replace(self, images=images, annotations=annotations, problems=problems)


def from_document(path: Path, document: Record, problems: Iterable[Problem] = ()) -> CocoFile:
    """Mends `document` in place. An annotation's `origin`, if any, says where it was written."""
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

    if len(annotations) >= _FEWEST_TO_JUDGE and all(max(a["bbox"]) <= 1 for a in annotations):
        raise UserError(f"{path}: its boxes are fractions of the image, where pixels are expected")
    if could_be_corners and sum(p.kind in (CLIPPED, OUTSIDE) for p in problems) > len(listed) / 5:
        raise UserError(
            f"{path}: its boxes read as [left, top, right, bottom], and many leave the image. "
            "COCO's are [x, y, width, height]"
        )
    return CocoFile(path, list(images.values()), annotations, category_ids, problems, (path,))


def _images(path: Path, document: Record) -> dict[str, Record]:
    """By id, as text: some tools write 7 in one list and "7" in the other."""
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
