"""`cmt-dense convert`: writes the merged, mended labels again, in one format."""

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import singledispatch
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import cv2
import numpy as np

from cmt_dense.data.cache import reading_once
from cmt_dense.data.checks.images import check_images
from cmt_dense.data.checks.masks import check_masks
from cmt_dense.data.dataset import load_dataset
from cmt_dense.data.discovery import CLASSES, MASKS, OBJECTS, LabelKind
from cmt_dense.data.files import Unused
from cmt_dense.data.formats.base import NoLabelsFound
from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.formats.rasterize import drawing
from cmt_dense.data.guesses import guesses_in, write_guesses
from cmt_dense.data.labels.class_table import read_classes
from cmt_dense.data.labels.mask_classes import Survey, decide_labels, published_for, survey
from cmt_dense.data.labels.objects import CocoFile, extras_of
from cmt_dense.data.names import common_spellings, object_classes
from cmt_dense.data.problems import Problem, printable, require_none_fatal, summarise
from cmt_dense.data.split import ListedSplit, ObjectSplit, Split
from cmt_dense.data.writers import WRITERS, Lost, SamplesBySplit, polygons, with_stems
from cmt_dense.errors import UserError
from cmt_dense.files import OutputFolder
from cmt_dense.media.header import Size
from cmt_dense.media.masks import IGNORED
from cmt_dense.options.commands import ConvertOptions
from cmt_dense.options.wording import takes, worded
from cmt_dense.structures import Detections, Patch, Prediction, Record, Sample, Segmentation

_MERGED = "Masks do not tell apart the objects of one class"
_BOXES = "Masks cannot hold an object that has only a box, so its box is ignored, as 255"

_EXTRA = "Only classes, boxes and outlines are carried over, so these objects lost `{}`"
_REGIONS = "Masks do not tell objects apart, so each connected region became one"
_IGNORED = "Only masks can hold ignored pixels, so in these images they became background"

_LEAST_SIDE = 1
_SPECKS = "These were too thin to outline, and are left out"


class _Labels(NamedTuple):
    classes: list[str]
    samples: SamplesBySplit
    problems: list[Problem]


def _read_objects(
    splits: Mapping[str, ObjectSplit], options: ConvertOptions, lost: Lost
) -> _Labels:
    cocos = {name: split.read() for name, split in splits.items()}
    if options.to == "masks" and not any(map(CocoFile.has_masks, cocos.values())):
        raise UserError(f"{next(iter(cocos.values())).path}: has boxes but no masks to draw")
    spellings = common_spellings(list(coco.category_ids) for coco in cocos.values())
    classes = list(dict.fromkeys(spellings.values()))
    samples = {}
    for name, coco in cocos.items():
        files = []
        for image, file in zip(coco.images, splits[name].files_of(coco), strict=True):
            if file is None:
                raise UserError(f"{coco.path}: lists {image['file_name']}, which is not there")
            files.append(file)
        if files:
            samples[name] = [
                _drawable(each, classes, lost) for each in coco.samples(classes, files)
            ]
    kept = {"layer"} if options.to == "masks" else set()
    for each in (each for coco in cocos.values() for each in coco.annotations):
        lost.update(_EXTRA.format(printable(name)) for name in {*extras_of(each)} - kept)
    sizes = {name: {each.image: each.size for each in listed} for name, listed in samples.items()}
    problems = [problem for coco in cocos.values() for problem in coco.problems]
    require_none_fatal(problems := problems + check_images(sizes))
    return _Labels(classes, samples, problems)


def _drawable(sample: Sample, classes: Sequence[str], lost: Lost) -> Sample:
    """Returns the sample with a semantic mask, which is rasterized from its objects on demand."""

    def mask() -> Segmentation:
        objects = sample.objects()
        outlined = sum(bool(each.get("segmentation")) for each in objects)
        lost.update({_MERGED: outlined, _BOXES: len(objects) - outlined})
        drawn = drawing(dict(enumerate(classes)), objects, sample.size)
        return Segmentation(drawn.classes, drawn.numbers())

    return replace(sample, mask=mask)


def _read_masks(
    splits: Mapping[str, ListedSplit[Pair]], options: ConvertOptions, lost: Lost
) -> _Labels:
    pairs = {name: split.read() for name, split in splits.items()}
    found = Survey.joined(map(survey, pairs.values()))
    require_none_fatal(found.problems)
    given = read_classes(options.class_words) if options.class_words else None
    first = next(iter(splits.values()))
    flags = (given, options.ignore_index, None)
    labels = published_for(first.read()[0], *flags) or decide_labels(first.path, found, *flags)
    require_none_fatal(problems := check_masks(splits, labels))
    classes = list(labels.classes) if options.to == "masks" else object_classes(labels.classes)

    def sample(pair: Pair) -> Sample:
        def objects() -> list[Record]:
            return regions(labels.read(pair.mask), labels.classes, classes, lost)

        return replace(labels.sample(pair, found.masks[pair.mask].size), objects=objects)

    samples = {name: list(map(sample, listed)) for name, listed in pairs.items()}
    return _Labels(classes, samples, problems)


def _refuse_classes(splits: Mapping[str, Split], options: ConvertOptions, lost: Lost) -> NoReturn:
    data = " + ".join(map(str, options.paths))
    raise UserError(f"{data}: has a folder for each class, and no objects or masks")


_READERS: dict[LabelKind, Callable[[Any, ConvertOptions, Lost], _Labels]] = {
    OBJECTS: _read_objects,
    MASKS: _read_masks,
    CLASSES: _refuse_classes,
}


def regions(
    numbers: np.ndarray, names: Sequence[str], classes: Sequence[str], lost: Lost
) -> list[Record]:
    """Returns the connected regions of a mask as objects of `classes`. Its values index `names`."""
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


def mark_as_guesses(folder: Path, form: str, stems: Collection[str] = ()) -> None:
    """Reads back a data set that was just written in `form`, and records its labels as guesses."""
    kind: LabelKind = MASKS if form == "masks" else OBJECTS
    with suppress(NoLabelsFound):  # YOLO's files are all empty if nothing was found
        write_guesses(folder, kind.find(folder).values(), stems)


@singledispatch
def sample_of(found: Prediction, file: Path, classes: Sequence[str], lost: Lost) -> Sample:
    """Turns a prediction into labels, for a person to correct."""
    raise NotImplementedError(type(found))


@sample_of.register
def _of_detections(found: Detections, file: Path, classes: Sequence[str], lost: Lost) -> Sample:
    objects = _objects(found.confident(), lost)
    return _drawable(Sample(file, found.size, objects.copy), classes, lost)


@sample_of.register
def _of_segmentation(found: Segmentation, file: Path, classes: Sequence[str], lost: Lost) -> Sample:
    names = found.classes
    height, width = found.labels.shape
    packed = zlib.compress(found.labels.astype(np.uint8).tobytes(), 1)  # all masks stay in memory

    def mask() -> Segmentation:
        labels = np.frombuffer(zlib.decompress(packed), np.uint8).reshape(height, width)
        return Segmentation(names, labels)

    def outlined() -> list[Record]:
        return _outlined(regions(mask().labels, names, classes, lost), (width, height), lost)

    return Sample(file, (width, height), outlined, mask)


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
    """Replaces the objects' RLE masks with polygons, which labelling tools can edit."""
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
    problems: list[Problem]  # found in the labels that were read, such as mended boxes

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{count} in {name}" for name, count in self.splits.items())
        lines = [summarise(self.problems)] if self.problems else []
        lines += [f"Wrote {self.path}: {len(self.classes)} classes; images: {sizes}"]
        lines += [f"{what} ({count})" for what, count in self.lost.items()]
        if not self.lost:
            is_clean = not self.problems
            lines += ["Nothing was lost." if is_clean else "All but the above was carried over."]
        return worded("\n".join(lines))


@takes(ConvertOptions)
def convert(options: ConvertOptions) -> Converted:
    """Writes a data set again, as `cmt-dense convert` does. The keywords are that command's flags.

    `data` is a folder, a label file, or a list of them. The images are copied, and the splits are
    those that `train` would use.
    """
    output = OutputFolder(options.out)
    output.require_empty(options.paths)
    lost: Lost = Counter()
    with reading_once():
        dataset = load_dataset(options)
        splits, problems = dataset.all_splits()
        require_none_fatal(problems)
        classes, samples, flaws = _READERS[dataset.kind](splits, options, lost)
        unused, leftovers = dataset.unused_files()
        with output.new_data_set() as folder:
            WRITERS[options.to](folder, classes, samples, lost)
            if guessed := {file for split in splits.values() for file in guesses_in(split)}:
                stems = {stem for _, each, stem in with_stems(samples) if each.image in guessed}
                mark_as_guesses(folder, options.to, stems)
    counts = {name: len(listed) for name, listed in samples.items()}
    return Converted(
        output.path, classes, counts, dict(+lost), unused, [*problems, *flaws, *leftovers]
    )
