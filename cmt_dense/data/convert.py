"""`cmt-dense convert`: writes the merged, mended labels again, in one format."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from cmt_dense.data.cache import reading_once
from cmt_dense.data.checks.images import check_images
from cmt_dense.data.checks.masks import check_masks
from cmt_dense.data.dataset import read_for_training
from cmt_dense.data.discovery import CLASSES, MASKS
from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.formats.rasterize import drawing
from cmt_dense.data.labels.class_table import read_classes
from cmt_dense.data.labels.mask_classes import Survey, decide_labels, published_for, survey
from cmt_dense.data.labels.named_masks import BACKGROUND
from cmt_dense.data.labels.objects import CocoFile, Record
from cmt_dense.data.names import common_spellings, folded
from cmt_dense.data.problems import Problem, require_none_fatal, summarise
from cmt_dense.data.split import ListedSplit, ObjectSplit
from cmt_dense.data.unused_files import Unused, unused_files
from cmt_dense.data.writers import WRITERS, Lost, Scene, Source, polygons
from cmt_dense.errors import UserError
from cmt_dense.files import appearing_whole, require_new_folder
from cmt_dense.media.header import Size
from cmt_dense.media.masks import IGNORED
from cmt_dense.options.commands import ConvertOptions
from cmt_dense.options.wording import takes, worded
from cmt_dense.structures import Detections, Patch, Prediction, Segmentation

_MERGED = "Masks do not tell apart the objects of one class"
_BOXES = "Masks cannot hold an object that has only a box, so its box is ignored, as 255"

_REGIONS = "Masks do not tell objects apart, so each connected region became one"
_IGNORED = "Only masks can hold ignored pixels, so in these images they became background"

_LEAST_SIDE = 1
_SPECKS = "These were too thin to outline, and are left out"


def _read_objects(splits: Mapping[str, ObjectSplit], options: ConvertOptions, lost: Lost) -> Source:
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


def _read_masks(
    splits: Mapping[str, ListedSplit[Pair]], options: ConvertOptions, lost: Lost
) -> Source:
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


def scene_of(file: Path, found: Prediction, classes: Sequence[str], lost: Lost) -> Scene:
    if isinstance(found, Detections):
        objects = _objects(found.confident(), lost)
        mask = partial(drawn_mask, classes, objects, found.size, lost)
        return Scene(file, found.size, objects.copy, mask)
    assert isinstance(found, Segmentation)
    names, (height, width) = found.classes, found.labels.shape
    packed = zlib.compress(found.labels.astype(np.uint8).tobytes(), 1)  # every image's is held

    def numbers() -> np.ndarray:
        return np.frombuffer(zlib.decompress(packed), np.uint8).reshape(height, width)

    def outlined() -> list[Record]:
        return _outlined(regions(numbers(), names, classes, lost), (width, height), lost)

    return Scene(file, (width, height), outlined, lambda: (names, numbers()))


def _objects(found: Detections, lost: Lost) -> list[Record]:
    objects = []
    for row in found.rows(range(len(found.classes))):
        x, y, width, height = row["bbox"]
        corners = np.clip([[x, y], [x + width, y + height]], 0, found.size).round(2)
        if (sides := (corners[1] - corners[0]).round(2)).min() >= _LEAST_SIDE:
            box = [*corners[0].tolist(), *sides.tolist()]
            objects.append(row | {"bbox": box, "area": float(sides.prod()), "iscrowd": 0})
    return objects if found.patches is None else _outlined(objects, found.size, lost)


def _outlined(objects: Sequence[Record], size: Size, lost: Lost) -> list[Record]:
    """With polygons in place of run lengths, which no labelling tool lets a person edit."""
    kept = []
    for each in objects:
        patch = Patch.from_coco(each["segmentation"], size)
        if found := polygons(patch):
            kept.append(each | {"segmentation": found, "area": int(patch.bitmap.sum())})
    lost[_SPECKS] += len(objects) - len(kept)
    return kept


@dataclass(frozen=True, repr=False)
class Converted:
    """A data set that `convert` wrote. Pass it wherever a folder of data is taken."""

    path: Path
    classes: list[str]
    splits: dict[str, int]  # the number of images in each
    lost: dict[str, int]  # what the format cannot hold, and how often that was met
    unused: list[Unused]
    problems: list[Problem]  # of the labels that were read, such as the boxes that were mended

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{count} in {name}" for name, count in self.splits.items())
        lines = [summarise(self.problems)] if self.problems else []
        lines += [f"Wrote {self.path}: {len(self.classes)} classes; images: {sizes}"]
        lines += [f"{what} ({count})" for what, count in self.lost.items()]
        return worded("\n".join(lines if self.lost else [*lines, "Nothing was lost."]))


@takes(ConvertOptions)
def convert(options: ConvertOptions) -> Converted:
    """Writes a data set again, as `cmt-dense convert` does. The keywords are that command's flags.

    `data` is a folder, a label file, or a list of them. The images are copied, and the splits are
    those that `train` would use.
    """
    out = Path(options.out)
    require_new_folder(out, options.paths)
    with reading_once():
        data, kind, splits, problems = read_for_training(options, None)
        if kind is CLASSES:
            raise UserError(f"{data}: has a folder for each class, and no objects or masks")
        lost: Counter[str] = Counter()
        read = _read_masks if kind is MASKS else _read_objects
        classes, scenes, flaws = read(splits, options, lost)
        unused, leftovers = unused_files(kind, kind.search(data))
        with appearing_whole(out) as folder:
            WRITERS[options.to](folder, classes, scenes, lost)
    counts = {name: len(listed) for name, listed in scenes.items()}
    return Converted(out, classes, counts, dict(+lost), unused, [*problems, *flaws, *leftovers])
