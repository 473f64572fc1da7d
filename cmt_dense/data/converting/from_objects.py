"""Reads boxes and instance masks as scenes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from cmt_dense.data.checks.images import check_images
from cmt_dense.data.converting.scene import Lost, Scene, Source
from cmt_dense.data.formats.drawn import drawing
from cmt_dense.data.labels.annotations import Record
from cmt_dense.data.labels.objects import CocoFile
from cmt_dense.data.media.header import Size
from cmt_dense.data.names import common_spellings
from cmt_dense.data.problems import require_none_fatal
from cmt_dense.data.splits.split import ObjectSplit
from cmt_dense.errors import UserError
from cmt_dense.flags.commands import ConvertOptions

_MERGED = "Masks do not tell apart the objects of one class"
_BOXES = "Masks cannot hold an object that has only a box, so its box is ignored, as 255"


def read(splits: Mapping[str, ObjectSplit], options: ConvertOptions, lost: Lost) -> Source:
    cocos = {name: split.read() for name, split in splits.items()}
    if options.to == "masks" and not any(map(CocoFile.has_masks, cocos.values())):
        raise UserError(f"{next(iter(cocos.values())).path}: has boxes but no masks to draw")
    spellings = common_spellings(list(coco.category_ids) for coco in cocos.values())
    classes, scenes = list(dict.fromkeys(spellings.values())), defaultdict(list)
    for name, coco in cocos.items():
        labels = {key: classes.index(spellings[n]) for n, key in coco.category_ids.items()}
        objects = defaultdict(list)
        for each in coco.annotations:
            objects[each["image_id"]].append({**each, "category_id": labels[each["category_id"]]})
        for image, file in zip(coco.images, splits[name].files_of(coco), strict=True):
            if file is None:
                raise UserError(f"{coco.path}: lists {image['file_name']}, which is not there")
            own, size = objects[image["id"]], (image["width"], image["height"])
            scenes[name].append(
                Scene(file, size, own.copy, partial(drawn_mask, classes, own, size, lost))
            )
    sizes = {name: {each.image: each.size for each in listed} for name, listed in scenes.items()}
    problems = [problem for coco in cocos.values() for problem in coco.problems]
    require_none_fatal(problems := problems + check_images(sizes))
    return Source(classes, dict(scenes), problems)


def drawn_mask(
    classes: Sequence[str], objects: Sequence[Record], size: Size, lost: Lost
) -> tuple[Sequence[str], np.ndarray]:
    outlined = [each["category_id"] for each in objects if each.get("segmentation")]
    lost.update({_MERGED: len(outlined), _BOXES: len(objects) - len(outlined)})
    mask = drawing(dict(enumerate(classes)), objects, size)
    return mask.classes, mask.numbers()
