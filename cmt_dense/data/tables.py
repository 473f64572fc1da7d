"""Tables of a data set's splits, classes and object sizes."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from terminaltables import AsciiTable

from cmt_dense.data.coco_file import CocoFile
from cmt_dense.data.mask_labels import Labels
from cmt_dense.data.mask_survey import Survey
from cmt_dense.data.problems import printable

_SMALL, _LARGE = 32, 96  # COCO's bounds, as the side of a square
_BINS = (0, _SMALL, _LARGE, np.inf)


def object_tables(cocos: Mapping[str, CocoFile]) -> list[str]:
    rows: list[list] = [
        ["split", "images", "without objects", "objects", "most in one", "median image"]
    ]
    counts: dict[str, Counter[str]] = {}
    sides: dict[str, list[float]] = {}
    for split, coco in cocos.items():
        per_image = Counter(annotation["image_id"] for annotation in coco.annotations)
        sizes = sorted((image["width"], image["height"]) for image in coco.images) or [(0, 0)]
        rows.append([split, len(coco.images), len(coco.images) - len(per_image)])
        rows[-1] += [len(coco.annotations), max(per_image.values(), default=0)]
        rows[-1] += ["{} by {}".format(*sizes[len(sizes) // 2])]
        names = {number: name for name, number in coco.category_ids.items()}
        counts[split] = Counter(names[each["category_id"]] for each in coco.annotations)
        by_id = {number: sides.setdefault(name, []) for number, name in names.items()}
        for each in coco.annotations:
            by_id[each["category_id"]].append((each["bbox"][2] * each["bbox"][3]) ** 0.5)

    classes: list[list] = [
        ["class", *cocos, "size 5%", "median", "95%", "small", "medium", "large"]
    ]
    for name, values in sides.items():
        row = [printable(name), *(counts[split][name] for split in cocos)]
        if values:
            row += [f"{side:.0f}" for side in np.percentile(values, (5, 50, 95))]
            row += [f"{n / len(values):.0%}" for n in np.histogram(values, _BINS)[0]]
        classes.append(row)
    note = (
        "Size is the side of a square of the box's area, in pixels. "
        f"Small is under {_SMALL}, and large over {_LARGE}."
    )
    return [table(rows), f"{table(classes)}\n{note}"]


def mask_table(surveys: Mapping[str, Survey], labels: Labels) -> str:
    groups = [(name, [value]) for name, value in zip(labels.classes, labels.values, strict=True)]
    groups += [("(ignored)", list(labels.ignored))] if labels.ignored else []
    rows: list[list] = [["class", "value"], *([printable(n), labels.listed(v)] for n, v in groups)]
    for split, found in surveys.items():
        masks = [counts or {} for _, counts in found.counts(labels.as_colours)]
        total = sum(sum(counts.values()) for counts in masks) or 1
        rows[0] += [f"{split} images", f"{split} pixels"]
        for row, (_, values) in zip(rows[1:], groups, strict=True):
            pixels = [sum(counts.get(value, 0) for value in values) for counts in masks]
            row += [np.count_nonzero(pixels), f"{sum(pixels) / total:.2%}"]
    return table(rows)


def table(rows: list[list]) -> str:
    drawn = AsciiTable([[str(cell) for cell in row] for row in rows])
    drawn.justify_columns = dict.fromkeys(range(1, len(rows[0])), "right")
    return str(drawn.table)
