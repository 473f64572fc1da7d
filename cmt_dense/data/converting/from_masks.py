"""Reads images and their masks as scenes."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from cmt_dense.data.checks.masks import check_masks
from cmt_dense.data.converting.scene import Lost, Scene, Source
from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.labels.annotations import Record
from cmt_dense.data.labels.class_table import read_classes
from cmt_dense.data.labels.mask_classes import decide_labels, published_for
from cmt_dense.data.labels.mask_survey import Survey, survey
from cmt_dense.data.labels.named_masks import BACKGROUND
from cmt_dense.data.media.masks import IGNORED
from cmt_dense.data.names import folded
from cmt_dense.data.patch import Patch
from cmt_dense.data.problems import require_none_fatal
from cmt_dense.data.splits.split import ListedSplit
from cmt_dense.flags.commands import ConvertOptions

_REGIONS = "Masks do not tell objects apart, so each connected region became one"
_IGNORED = "Only masks can hold ignored pixels, so in these images they became background"


def read(splits: Mapping[str, ListedSplit[Pair]], options: ConvertOptions, lost: Lost) -> Source:
    pairs = {name: split.read() for name, split in splits.items()}
    found = Survey.joined(map(survey, pairs.values()))
    require_none_fatal(found.problems)
    given = read_classes(options.class_words) if options.class_words else None
    first, flags = next(iter(splits.values())), (given, options.ignore_index, None)
    labels = published_for(first.read()[0], *flags) or decide_labels(first.path, found, *flags)
    require_none_fatal(problems := check_masks(splits, labels))
    classes = classes_for(labels.classes, as_regions=options.to != "masks")

    def scene(pair: Pair) -> Scene:
        def objects() -> list[Record]:
            return regions(labels.read(pair.mask), labels.classes, classes, lost)

        size = found.masks[pair.mask].size
        return Scene(pair.image, size, objects, lambda: (labels.classes, labels.read(pair.mask)))

    return Source(classes, {name: list(map(scene, each)) for name, each in pairs.items()}, problems)


def classes_for(names: Sequence[str], as_regions: bool) -> list[str]:
    """The background makes no objects."""
    left_out = (BACKGROUND, "0", "#000000") if as_regions else ()
    return [name for name in names if folded(name) not in left_out]


def regions(
    numbers: np.ndarray, names: Sequence[str], classes: Sequence[str], lost: Lost
) -> list[Record]:
    """The connected parts of a mask whose values are `names`, as objects of `classes`."""
    objects = []
    size = (numbers.shape[1], numbers.shape[0])
    for number in np.unique(numbers).tolist():
        if number == IGNORED or names[number] not in classes:
            lost[_IGNORED] += number == IGNORED
            continue
        _, parts, facts, _ = cv2.connectedComponentsWithStats((numbers == number).view(np.uint8))
        for region, (x, y, width, height, area) in enumerate(facts[1:].tolist(), 1):
            patch = Patch.of(parts[y : y + height, x : x + width] == region, x, y)
            shape = {"bbox": [x, y, width, height], "segmentation": patch.to_coco(size)}
            label = classes.index(names[number])
            objects.append({"category_id": label, **shape, "area": area, "iscrowd": 0})
    lost[_REGIONS] += len(objects)
    return objects
