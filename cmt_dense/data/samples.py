"""Sheets of sample images, with their labels drawn as training will see them."""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps
from pycocotools import mask as rle

from cmt_dense.data.annotations import Record
from cmt_dense.data.class_folder import Example
from cmt_dense.data.images import read_image
from cmt_dense.data.mask_folder import Pair
from cmt_dense.data.mask_labels import IGNORED, Labels
from cmt_dense.data.split import Split
from cmt_dense.errors import UserError
from cmt_dense.viz.boxes import Box, contact_sheet, draw_boxes, fitted, titled
from cmt_dense.viz.masks import draw_labels, draw_masks, with_legend

Item = TypeVar("Item")

_TILE = 400
_COLUMNS = 4
_PER_SPLIT = {"train": 8, "all": 12}
_TRIES = 50


def object_sheet(splits: Mapping[str, Split]) -> Image.Image | None:
    labels: dict[str, int] = {}
    tiles = [
        tile
        for name, split in splits.items()
        for tile in islice(_object_tiles(name, split, labels), _PER_SPLIT.get(name, _COLUMNS))
    ]
    return contact_sheet(tiles, min(_COLUMNS, len(tiles))) if tiles else None


def mask_sheet(splits: Mapping[str, Sequence[Pair]], labels: Labels) -> Image.Image | None:
    shown: set[int] = set()
    tiles = [
        tile
        for name, pairs in splits.items()
        for tile in islice(_mask_tiles(name, pairs, labels, shown), _PER_SPLIT.get(name, _COLUMNS))
    ]
    if not tiles:
        return None
    names = {number: labels.classes[number] for number in sorted(shown - {IGNORED})}
    return with_legend(contact_sheet(tiles, min(_COLUMNS, len(tiles))), names)


def class_sheet(splits: Mapping[str, Sequence[Example]]) -> Image.Image | None:
    """The classes take turns, so that the rare ones show too."""
    tiles = []
    for name, examples in splits.items():
        by_class = defaultdict(list)
        for example in examples:
            by_class[example.folder].append(example)
        turns = chain.from_iterable(zip_longest(*map(_shuffled, by_class.values())))
        for example in islice(filter(None, turns), 4 * _PER_SPLIT.get(name, _COLUMNS)):
            with suppress(UserError):  # the report names it
                image = Image.fromarray(read_image(example.image))
                picture = ImageOps.pad(image, (_TILE // 2, _TILE // 2), color="white")
                tiles.append(titled(picture, f"{name}: {example.folder}"))
    return contact_sheet(tiles, min(2 * _COLUMNS, len(tiles))) if tiles else None


def _shuffled(items: Sequence[Item]) -> list[Item]:
    return random.Random(0).sample(items, min(_TRIES, len(items)))


def _object_tiles(name: str, split: Split, labels: dict[str, int]) -> Iterator[Image.Image]:
    coco = split.parse()
    names = {number: each for each, number in coco.category_ids.items()}
    for each in coco.category_ids:
        labels.setdefault(each, len(labels))
    objects = defaultdict(list)
    for annotation in coco.annotations:
        objects[annotation["image_id"]].append(annotation)
    rows = [(i, file) for i, file in zip(coco.images, split.files_of(coco), strict=True) if file]
    for image, file in _shuffled([row for row in rows if row[0]["id"] in objects] or rows):
        with suppress(UserError):  # the report names it
            size = (image["width"], image["height"])
            picture = fitted(Image.fromarray(read_image(file, size)), _TILE)
            scale = np.array([*picture.size] * 2) / [*size, *size]
            found = [(each, names[each["category_id"]]) for each in objects[image["id"]]]
            masks = ((_mask(a, size, scale), labels[n]) for a, n in found if a.get("segmentation"))
            boxes = [Box((a["bbox"] * scale).tolist(), labels[n], n) for a, n in found]
            yield titled(draw_boxes(draw_masks(picture, masks, 0.4), boxes), f"{name}: {file.name}")


def _mask(annotation: Record, size: tuple[int, int], scale: np.ndarray) -> np.ndarray:
    mask = annotation["segmentation"]
    if isinstance(mask, list):  # drawn at the tile's size
        polygons = [(np.reshape(polygon, (-1, 2)) * scale[:2]).ravel().tolist() for polygon in mask]
        width, height = np.rint(size * scale[:2]).astype(int)
        return rle.decode(rle.merge(rle.frPyObjects(polygons, height, width)))
    return rle.decode(
        rle.frPyObjects(mask, *mask["size"]) if isinstance(mask["counts"], list) else mask
    )


def _mask_tiles(
    name: str, pairs: Sequence[Pair], labels: Labels, shown: set[int]
) -> Iterator[Image.Image]:
    for pair in _shuffled(pairs):
        with suppress(UserError):  # the report names it
            numbers = labels.read(pair.mask)
            image = Image.fromarray(read_image(pair.image, (numbers.shape[1], numbers.shape[0])))
            shown.update(np.unique(numbers).tolist())
            yield titled(draw_labels(fitted(image, _TILE), numbers), f"{name}: {pair.image.name}")
