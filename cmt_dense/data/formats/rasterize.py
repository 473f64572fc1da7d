"""Reads any format of objects with masks as semantic masks, with a class for each pixel."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from cmt_dense.data.files import locate
from cmt_dense.data.formats.base import Format, Found, Listing, Place
from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.labels.named_masks import DrawnMask, Shape
from cmt_dense.data.labels.objects import UNLABELLED, CocoFile
from cmt_dense.data.names import BACKGROUND, folded
from cmt_dense.data.problems import MISSING, Problem
from cmt_dense.data.tree import Tree
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.media.masks import IGNORED
from cmt_dense.structures import Record

_BOXES = "Objects without a mask, whose boxes are ignored"


def as_masks(objects: Format[CocoFile]) -> Format[Listing[Pair]]:
    name = f"{objects.name}, drawn as masks"
    find = partial(_find, objects)
    read = partial(_read, objects)
    return Format(name, objects.key, find, read, only_on_request=objects.only_on_request)


def _find(objects: Format[CocoFile], tree: Tree) -> Iterator[Found]:
    for found in objects.find(tree):
        with suppress(UserError):  # reading the labels later raises the error
            if not found.passed_over:
                parsed = objects.parse(found.place)
                if parsed.annotations and not parsed.has_masks():
                    found = found._replace(passed_over="has boxes but no masks")
        yield found


def _read(objects: Format[CocoFile], place: Place) -> Listing[Pair]:
    coco = objects.parse(place)
    by_image = defaultdict(list)
    classes = {key: name for name, key in coco.category_ids.items()}
    for each in coco.annotations:
        by_image[each["image_id"]].append(each)
    pairs = []
    unlabelled = []
    problems = list(coco.problems)
    names = [image["file_name"] for image in coco.images]
    for image, name, file in zip(coco.images, names, locate(names, place.images), strict=True):
        if file is None:
            message = f"{coco.path}: lists {name}, which is not in {place.images}"
            problems.append(Problem(MISSING, message, fatal=True))
            continue
        mask = drawing(classes, by_image[image["id"]], (image["width"], image["height"]), coco.path)
        pairs.append(Pair(file, mask))
        unlabelled += [file] if UNLABELLED in image else []
        if any(not shape.mask and shape.number != IGNORED for shape in mask.shapes):
            problems.append(Problem(_BOXES, str(file)))
    return Listing(pairs, problems, coco.sources, tuple(unlabelled))


def drawing(
    classes: Mapping[int, str], objects: Sequence[Record], size: Size, source: Path = Path()
) -> DrawnMask:
    """Returns the semantic mask of `objects`. `classes` maps each `category_id` to its name."""
    keys = [key for key, name in classes.items() if folded(name) != BACKGROUND]
    if len(keys) >= IGNORED:
        raise UserError(f"{source}: has {len(keys)} classes, and a mask holds {IGNORED - 1}")
    numbers = {key: number for number, key in enumerate(keys, 1)}
    shapes = []
    for each in sorted(objects, key=_height):
        number = IGNORED if "is_region" in each else numbers.get(each["category_id"], 0)
        shapes.append(Shape(number, each["bbox"], each.get("segmentation")))
    return DrawnMask(source, (BACKGROUND, *(classes[key] for key in keys)), size, shapes)


def _height(annotation: Record) -> tuple[bool, int, float]:
    """Boxes go underneath. Within one of the tool's layers, a small object covers a large one."""
    layer = annotation.get("layer")
    layer = layer if isinstance(layer, int) else 0
    return bool(annotation.get("segmentation")), layer, -annotation["area"]
