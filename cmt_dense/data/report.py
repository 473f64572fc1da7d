"""`cmt-dense check`: what a data set holds, and what is wrong with it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from cmt_dense.data.checks import check_classes, check_masks, check_objects
from cmt_dense.data.choice import HoldoutOptions, choose_splits
from cmt_dense.data.class_folder import ClassSplit, find_class_splits, in_label_order
from cmt_dense.data.class_table import read_classes
from cmt_dense.data.coco_file import CocoFile
from cmt_dense.data.files import WHOLE
from cmt_dense.data.layout import NoObjectsFound, find_splits
from cmt_dense.data.mask_classes import decide_labels, published_for
from cmt_dense.data.mask_folder import MaskSplit, find_mask_splits
from cmt_dense.data.mask_survey import Survey, survey
from cmt_dense.data.once import reading_once
from cmt_dense.data.problems import Problem, printable, require_none_fatal, summarise
from cmt_dense.data.samples import class_sheet, mask_sheet, object_sheet
from cmt_dense.data.split import Split
from cmt_dense.data.tables import mask_table, object_tables, table
from cmt_dense.errors import UserError

_COCO_MOST_OBJECTS = 100


@dataclass(frozen=True)
class Report:
    summary: str
    problems: list[Problem]
    sheet: Image.Image | None  # None if no image could be drawn

    def text(self, examples: int | None = None) -> str:
        """With the first `examples` of each kind of problem, or with all."""
        parts = [self.summary]
        for is_fatal, title in ((True, "Errors, which stop train and test"), (False, "Warnings")):
            if chosen := [problem for problem in self.problems if problem.fatal == is_fatal]:
                parts.append(f"{title}\n{'-' * len(title)}\n{summarise(chosen, examples)}")
        return "\n\n".join(parts if self.problems else [*parts, "No problems found."])


def check_data(
    data: Path,
    task: str | None = None,
    classes: Sequence[str] | None = None,
    ignore_index: int | None = None,
    holdout: HoldoutOptions | None = None,
) -> Report:
    """`task` is "objects", "masks" or "classes". By default it is the first that `data` holds."""
    holdout = holdout or HoldoutOptions()
    with reading_once():
        if task == "classes":
            return _classes(data, holdout)
        if task != "masks" and classes is None and ignore_index is None:
            try:
                return _objects(data, holdout)
            except NoObjectsFound as error:
                if task is None and _holds(data, find_mask_splits):
                    return _masks(data, None, None, holdout)
                if task is None and _holds(data, find_class_splits):
                    return _classes(data, holdout)
                raise UserError(
                    f"{error}. Nor does it hold images/ with masks/, or a folder for each class"
                ) from None
        return _masks(data, classes, ignore_index, holdout)


def _holds(data: Path, find: Callable[[Path], object]) -> bool:
    try:
        return bool(find(data))
    except UserError:
        return False


def _as_trained(data: Path, found: dict, holdout: HoldoutOptions) -> tuple[dict, list[Problem]]:
    try:
        splits = choose_splits(data, found, ("train", "val"), holdout, is_training=True)
    except UserError as error:
        return found, [Problem("Splits that train could not use", str(error))]
    return {name: splits[name] for name in ("train", "val", "test") if name in splits}, []


def _heading(data: Path, kind: str, splits: Mapping[str, Split | MaskSplit | ClassSplit]) -> str:
    heading = f"{printable(str(data))}: {kind}."
    if holdout := getattr(splits.get("val"), "holdout", None):
        heading += f" It has no val split, so train sets one aside, with seed {holdout.seed}."
    return heading


def _objects(data: Path, holdout: HoldoutOptions) -> Report:
    splits, problems = _as_trained(data, find_splits(data), holdout)
    cocos, unreadable = {}, {}
    for name, split in splits.items():
        try:
            cocos[name] = split.parse()
        except UserError as error:
            unreadable[name] = Problem("Files that cannot be read", str(error), fatal=True)
    if not cocos:
        require_none_fatal(unreadable.values())
    splits = {name: splits[name] for name in cocos}
    problems += unreadable.values()
    has_masks = any(a.get("segmentation") for coco in cocos.values() for a in coco.annotations)
    for coco in cocos.values():
        mixed = has_masks and any(each.get("segmentation") for each in coco.annotations)
        problems += (coco.with_masks() if mixed else coco).problems + list(_crowded(coco))
    problems += check_objects(splits)
    first = splits.get("train") or splits.get(WHOLE) or next(iter(splits.values()))
    kind = f"{first.format}, with boxes{' and masks' if has_masks else ''}"
    summary = "\n\n".join([_heading(data, kind, splits), *object_tables(cocos)])
    return Report(summary, problems, object_sheet(splits))


def _crowded(coco: CocoFile) -> Iterator[Problem]:
    kind = f"Images of over {_COCO_MOST_OBJECTS} objects, which need --max-objects"
    counts = Counter(annotation["image_id"] for annotation in coco.annotations)
    for image in coco.images:
        if (count := counts[image["id"]]) > _COCO_MOST_OBJECTS:
            yield Problem(kind, f"{coco.path}: {image['file_name']} has {count}")


def _masks(
    data: Path, classes: Sequence[str] | None, ignore_index: int | None, holdout: HoldoutOptions
) -> Report:
    splits, problems = _as_trained(data, find_mask_splits(data), holdout)
    pairs = {name: split.parse()[0] for name, split in splits.items()}
    surveys = {name: survey(listed) for name, listed in pairs.items()}
    # As in training, the test split has no say in the classes.
    found = Survey.joined(s for name, s in surveys.items() if name != "test" or len(surveys) == 1)
    given, labels = read_classes(classes) if classes else None, None
    if found.masks:
        try:
            first = next(pair for listed in pairs.values() for pair in listed)
            labels = published_for(first, given, ignore_index, None)
            labels = labels or decide_labels(data, found, given, ignore_index, None)
        except UserError as error:
            problems.append(Problem("Classes that cannot be told", str(error), fatal=True))
    problems += check_masks(splits, labels)
    parts = [_heading(data, "images and masks", splits)]
    parts.append(table([["split", "images"], *([name, len(pairs[name])] for name in pairs)]))
    if labels is not None:
        parts += [printable(labels.describe()), mask_table(surveys, labels)]
    return Report("\n\n".join(parts), problems, mask_sheet(pairs, labels) if labels else None)


def _classes(data: Path, holdout: HoldoutOptions) -> Report:
    splits, problems = _as_trained(data, find_class_splits(data), holdout)
    examples = {name: split.parse()[0] for name, split in splits.items()}
    counts = [Counter(each.folder for each in listed) for listed in examples.values()]
    names = in_label_order(each for listed in examples.values() for each in listed)
    rows: list[list] = [["class", *splits]]
    rows += [[printable(name), *(count[name] for count in counts)] for name in names]
    rows += [["(all)", *map(len, examples.values())]]
    summary = f"{_heading(data, 'a folder for each class', splits)}\n\n{table(rows)}"
    return Report(summary, problems + check_classes(splits), class_sheet(examples))
