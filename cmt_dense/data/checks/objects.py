"""Checks and describes boxes and instance masks."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cmt_dense.data.checks.description import Description, Samples, photo, sheet_of, shuffled
from cmt_dense.data.checks.images import Sizes, check_images
from cmt_dense.data.labels.objects import CocoFile
from cmt_dense.data.names import common_spellings, match_class
from cmt_dense.data.problems import MISSING, UNREADABLE, Problem, printable
from cmt_dense.data.split import ObjectSplit
from cmt_dense.errors import UserError
from cmt_dense.media.pixels import PixelRule
from cmt_dense.structures import COCO_MOST_OBJECTS, Patch
from cmt_dense.viz.drawing import Box, draw_boxes, draw_labels
from cmt_dense.viz.tables import table

_SMALL, _LARGE = 32, 96  # COCO's bounds, as the side of a square
_BINS = (0, _SMALL, _LARGE, np.inf)


def check_objects(splits: Mapping[str, ObjectSplit], images: bool = True) -> list[Problem]:
    """Returns the splits' problems, except the warnings that `ObjectSplit.parse` lists."""
    problems: list[Problem] = []
    sizes: dict[str, Sizes] = {}
    classes = {}
    for name, split in splits.items():
        coco = split.parse()
        sizes[name] = {}
        named = dict[Path, str]()
        problems += [problem for problem in coco.problems if problem.fatal]
        for image, file in zip(coco.images, split.files_of(coco), strict=True):
            if file is None:
                message = f"{coco.path}: lists {image['file_name']}, which is not in {split.images}"
                problems.append(Problem(MISSING, message, fatal=True))
                continue
            if (first := named.setdefault(file, image["file_name"])) != image["file_name"]:
                message = (
                    f"{coco.path}: lists {first} and {image['file_name']}, and has only {file}"
                )
                problems.append(Problem(MISSING, message, fatal=True))
            elif file in sizes[name]:
                problems.append(Problem("Images listed twice", f"{coco.path}: {file}"))
            sizes[name][file] = (image["width"], image["height"])
        classes[name] = coco.labelled_classes()
        if name != "test" and not classes[name] and not any(p.fatal for p in problems):
            message = f"{coco.path}: its {name} split has no objects"
            problems.append(Problem("Splits without objects", message, fatal=True))
        elif name != "test" and classes[name] and all(each["iscrowd"] for each in coco.annotations):
            message = (
                f"{coco.path}: every object of its {name} split is marked iscrowd or difficult"
            )
            problems.append(
                Problem("Splits with nothing to learn or score", message, name == "train")
            )
    if "train" in splits and "val" in splits:
        for name, other, kind in (
            ("val", "train", "Classes with no object in train, which cannot be learned"),
            ("train", "val", "Classes with no object in val, which are left out of the score"),
        ):
            lacking = (each for each in classes[name] if not match_class(each, classes[other]))
            problems += [Problem(kind, f"{splits[other].path}: {each}") for each in lacking]
    return problems + (check_images(sizes) if images else [])


def describe(splits: Mapping[str, ObjectSplit], rule: PixelRule) -> Description:
    cocos = {}
    unreadable = []
    for name, split in splits.items():
        try:
            cocos[name] = split.parse()
        except UserError as error:
            unreadable.append(Problem(UNREADABLE, str(error), fatal=True))
    if not cocos:
        return Description("detection", [], {}, [], unreadable, None)
    splits = {name: splits[name] for name in cocos}
    problems = unreadable
    has_masks = next(iter(cocos.values())).is_mostly_masks()
    for coco in cocos.values():
        problems += (coco.with_masks() if has_masks and coco.has_masks() else coco).problems
    labels: dict[str, int] = {}
    sheet = sheet_of({name: _object_tiles(split, labels, rule) for name, split in splits.items()})
    has_any_mask = any(coco.has_masks() for coco in cocos.values())
    some = ", and masks for some objects" if has_any_mask else ""
    contents = f", with boxes{' and masks' if has_masks else some}"
    task = "instance" if has_masks else "detection"
    problems = problems + check_objects(splits)
    names = list(dict.fromkeys(_spellings(cocos).values()))
    counts = {n: {"images": len(c.images), "objects": c.count()} for n, c in cocos.items()}
    return Description(task, names, counts, object_tables(cocos), problems, sheet, contents)


def _spellings(cocos: Mapping[str, CocoFile]) -> dict[str, str]:
    return common_spellings(list(coco.category_ids) for coco in cocos.values())


def object_tables(cocos: Mapping[str, CocoFile]) -> list[str]:
    rows: list[list] = [
        ["split", "images", "without objects", "objects", "most in one", "median image"]
    ]
    counts: dict[str, Counter[str]] = {}
    sides: dict[str, list[float]] = {}
    spellings = _spellings(cocos)
    for split, coco in cocos.items():
        per_image = Counter(annotation["image_id"] for annotation in coco.annotations)
        sizes = sorted((image["width"], image["height"]) for image in coco.images) or [(0, 0)]
        rows.append([split, len(coco.images), len(coco.images) - len(per_image)])
        rows[-1] += [coco.count(), max(per_image.values(), default=0)]
        rows[-1] += ["{} by {}".format(*sizes[len(sizes) // 2])]
        names = {number: spellings[name] for name, number in coco.category_ids.items()}
        objects = [each for each in coco.annotations if "is_region" not in each]
        counts[split] = Counter(names[each["category_id"]] for each in objects)
        by_id = {number: sides.setdefault(name, []) for number, name in names.items()}
        for each in objects:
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


def _object_tiles(split: ObjectSplit, labels: dict[str, int], rule: PixelRule) -> Samples:
    coco = split.parse()
    names = {number: each for each, number in coco.category_ids.items()}
    for each in coco.category_ids:
        labels.setdefault(each, len(labels))
    objects = defaultdict(list)
    for annotation in (each for each in coco.annotations if "is_region" not in each):
        objects[annotation["image_id"]].append(annotation)
    rows = [(i, file) for i, file in zip(coco.images, split.files_of(coco), strict=True) if file]
    for image, file in shuffled([row for row in rows if row[0]["id"] in objects] or rows):
        with suppress(UserError):  # the checks report this error
            size = (image["width"], image["height"])
            picture = photo(file, size, rule)
            scale = np.array([*picture.size] * 2) / [*size, *size]
            found = [(each, names[each["category_id"]]) for each in objects[image["id"]]]
            painted = np.full(picture.size[::-1], -1)
            outlined = (row for row in found if row[0].get("segmentation"))
            for shape, name in sorted(outlined, key=lambda row: -row[0]["area"]):  # small on top
                patch = _patch(shape["segmentation"], size, scale[:2])
                left, top, right, bottom = patch.box
                under = painted[top:bottom, left:right]
                under[patch.bitmap[: under.shape[0], : under.shape[1]]] = labels[name]
            shows_names = len(found) <= COCO_MOST_OBJECTS
            boxes = [
                Box((a["bbox"] * scale).tolist(), labels[n], n if shows_names else "")
                for a, n in found
            ]
            yield draw_boxes(draw_labels(picture, painted, 0.4, ignored=-1), boxes), file.name


def _patch(mask: Any, size: tuple[int, int], scale: np.ndarray) -> Patch:
    if not isinstance(mask, list):
        return Patch.from_coco(mask, size).scaled(*scale)
    polygons = [(np.reshape(polygon, (-1, 2)) * scale).ravel().tolist() for polygon in mask]
    return Patch.from_coco(polygons, np.rint(size * scale).astype(int).tolist())
