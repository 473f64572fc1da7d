"""Finds the labels under the paths of --data, tells their kind, and chooses among duplicates."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Generic, TypeVar, cast

from cmt_dense.data.cache import once, reading_once
from cmt_dense.data.files import DataSource
from cmt_dense.data.formats import CLASS_FORMATS, MASK_FORMATS, OBJECT_FORMATS
from cmt_dense.data.formats.base import Format, NoLabelsFound
from cmt_dense.data.formats.class_folders import Example
from cmt_dense.data.formats.mask_folders import EXPECTED, Pair
from cmt_dense.data.formats.unsupported import format_of
from cmt_dense.data.holdout import identical
from cmt_dense.data.labels.class_table import ClassTable, read_classes
from cmt_dense.data.names import WHOLE, folded, split_called
from cmt_dense.data.problems import Problem
from cmt_dense.data.split import Batch, ListedSplit, ObjectSplit, Split
from cmt_dense.data.tree import Tree
from cmt_dense.errors import UserError
from cmt_dense.options.commands import LabelOptions

TWO_READINGS = "Data that can be read in two ways"

AnySplit = TypeVar("AnySplit", bound=Split)

_FEW = 0.05  # the share of images by which two exports of one project may differ
_PASSED_OVER = "Labels that are passed over"


def without_duplicates(
    batches: Sequence[Batch], kind: type[Split], preferred: str | None
) -> tuple[list[Batch], dict[Path, str], list[Problem]]:
    """Keeps one batch wherever several label mostly the same images.

    Returns the batches to read, in their order; the label files of the others, each with the
    reason that it is skipped; and warnings for the user.
    """
    splits = [batch.split for batch in batches]
    is_plain = len({*splits}) == len(splits) and (WHOLE not in splits or len(splits) == 1)
    if is_plain and len({batch.format for batch in batches}) == 1:
        return list(batches), {}, []  # no duplicates are possible, so nothing is parsed
    formats = list(dict.fromkeys(batch.format for batch in batches))

    @cache
    def labels_nothing(form: Format) -> bool:
        """True of a data.yaml beside labels of another format, whose images all look empty."""
        with suppress(UserError):
            return not any(kind((b,)).files(labelled=True) for b in batches if b.format == form)
        return False

    def rank(number: int) -> tuple[bool, bool, int, bool]:
        form = batches[number].format
        is_whole = batches[number].split == WHOLE
        return form.key != preferred, labels_nothing(form), formats.index(form), is_whole

    kept: dict[int, int] = {}  # the index of each kept batch, and its number of images
    owners: dict[object, list[int]] = defaultdict(list)
    passed_over = dict[Path, str]()
    problems = []
    for number in sorted(range(len(batches)), key=rank):
        batch = batches[number]
        try:
            images = set(kind((batch,)).files(labelled=True) or kind((batch,)).files())
        except UserError as error:
            if any(_is_stale(batch, batches[n]) for n in kept):
                passed_over[batch.place.path] = f"other labels are read in its place. {error}"
                continue
            images = set()  # the batch is kept, so that reading it later raises the error
        # An export whose images were moved into split folders has only their names in common.
        keys = [image if image.is_file() else folded(image.name) for image in images]
        shared = Counter(
            n for key in keys for n in owners.get(key, ()) if _compete(batch, batches[n])
        )
        duplicate = next(
            (n for n, count in shared.most_common(1) if 2 * count > min(kept[n], len(keys))), None
        )
        if duplicate is None:
            kept[number] = len(keys)
            for key in (*images, *{folded(image.name) for image in images}):
                owners[key].append(number)
            continue
        winner = batches[duplicate]
        _require_choosable(winner, batch)
        reason = f"{winner.place.path} labels the same images, and is read in its place"
        passed_over |= dict.fromkeys(kind((batch,)).sources(), reason)
        is_chosen = winner.format.key == preferred or labels_nothing(batch.format)
        if batch.format != winner.format and not is_chosen:
            if (more := sum(key not in owners for key in keys)) > _FEW * len(keys):
                raise UserError(
                    f"{winner} labels {kept[duplicate]} images, as {winner.format.name}. {batch} "
                    f"labels those and {more} more, as {batch.format.name}. Choose with --format "
                    f"{winner.format.key} or --format {batch.format.key}"
                )
            message = (
                f"{winner} is read, as {winner.format.name}. {batch} labels the same images, as "
                f"{batch.format.name}; to read that, pass --format {batch.format.key}"
            )
            problems.append(Problem(TWO_READINGS, message))
    return [batches[number] for number in sorted(kept)], passed_over, problems


def _require_no_contradiction(batches: Sequence[Batch], kind: type[Split]) -> None:
    """Raises if one batch is mostly a copy of another's images, with other labels."""
    if len({batch.export for batch in batches}) < 2:
        return
    owners: dict[Path, Batch] = {}
    for batch in batches:
        with suppress(UserError):  # reading the batch later raises the error
            owners |= dict.fromkeys(kind((batch,)).files(), batch)
    sizes = Counter(owners.values())
    shared = defaultdict(list)
    for copies in identical(owners):
        for one, other in combinations({owners[file]: file for file in copies}.values(), 2):
            shared[owners[one], owners[other]].append((one, other))
    for (first, second), pairs in shared.items():
        is_copy = (
            2 * len(pairs) > min(sizes[first], sizes[second]) and first.export != second.export
        )
        if is_copy and {first.split, second.split} <= {first.split, WHOLE, "train"}:
            digests = kind((first,)).digests() | kind((second,)).digests()
            if differing := [pair for pair in pairs if digests[pair[0]] != digests[pair[1]]]:
                raise UserError(
                    f"{first} and {second} hold the same {len(pairs)} images, and label "
                    f"{len(differing)} of them differently, such as {differing[0][0].name}. Remove "
                    "the outdated one, or name only the right folders in --data"
                )


def _is_stale(broken: Batch, whole: Batch) -> bool:
    """Whether an unreadable label file was superseded, as a data.yaml is after a conversion."""
    is_above = whole.place.path.is_relative_to(broken.place.path.parent)
    return broken.format != whole.format and broken.place.path.is_file() and is_above


def _compete(first: Batch, second: Batch) -> bool:
    """Whether two batches that share images count as duplicates.

    Two splits of one format do not: an image in both train and val is a leak, for the checks.
    """
    splits = {first.split, second.split}
    return first.format != second.format or len(splits) == 1 or WHOLE in splits


def _require_choosable(first: Batch, second: Batch) -> None:
    """Raises if two label files are duplicates and nothing says which of them to read."""
    one = first.place.path
    other = second.place.path
    is_tied = (first.format, first.split) == (second.format, second.split) and first.split != "test"
    if is_tied and one != other and one.is_file() and other.is_file():
        raise UserError(
            f"{first.root}: both {one} and {other} could be its labels. Remove one, or name the "
            f"right one: --data FILE{one.suffix}"
        )


@dataclass
class Discovery(Generic[AnySplit]):
    """The splits that a search found, and what it skipped."""

    splits: dict[str, AnySplit]  # those of "train", "val", "test" and "all" that are there
    trees: list[Tree]
    sources: list[Path] = field(default_factory=list)  # the files that led to the splits
    passed_over: dict[Path, str] = field(default_factory=dict)  # label files, with the reason
    problems: list[Problem] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class LabelKind(Generic[AnySplit]):
    """A kind of labels (objects, masks or classes), and the formats that can hold it."""

    noun: str  # completes "found no …"
    expected: str  # completes "Expected …"
    formats: Sequence[Format]
    split: type[AnySplit]
    unlabelled: str  # why an image is not used
    also_read_as: Sequence[Format] = ()  # formats of masks that the same folder may hold

    def find(self, data: DataSource | Path) -> dict[str, AnySplit]:
        return self.search(data).splits

    def search(self, data: DataSource | Path) -> Discovery[AnySplit]:
        given = DataSource((data,)) if isinstance(data, Path) else data
        with reading_once():
            return once((self, given), lambda: self._search(given))

    def _search(self, data: DataSource) -> Discovery[AnySplit]:
        for path in data.paths:
            if not path.exists():
                raise UserError(
                    f"{path}: no such folder. --data takes {self.noun}: {self.expected}"
                )
        given = {path.resolve(): path for path in data.paths}
        found = Discovery[AnySplit]({}, list(map(Tree.of, given)))
        batches = list[Batch]()
        for (real, path), tree in zip(given.items(), found.trees, strict=True):
            # With several paths, each may name its split, as in `--data train val`.
            split = split_called(real.stem) if len(given) > 1 else None
            if not (own := list(self._batches(tree, data, found, split))):
                raise NoLabelsFound(self._refusal(path, tree, found))
            batches += own
        if data.format and all(batch.format.key != data.format for batch in batches):
            names = ", ".join(dict.fromkeys(batch.format.name for batch in batches))
            raise UserError(f"--format {data.format}: found no such labels in {data}, only {names}")
        by_split = defaultdict(list)
        kept, passed_over, problems = without_duplicates(batches, self.split, data.format)
        _require_no_contradiction(kept, self.split)
        found.passed_over |= passed_over
        found.problems += problems
        by_name = self is MASKS and len({batch.place.path for batch in kept}) > 1
        for batch in kept:
            by_split[batch.split].append(replace(batch, by_name=by_name))
        found.splits = {name: self.split(tuple(listed)) for name, listed in by_split.items()}
        return found

    def _batches(
        self, tree: Tree, data: DataSource, findings: Discovery[AnySplit], split: str | None
    ) -> Iterator[Batch]:
        for each in self.formats:
            is_refined = str(data.format).startswith(f"{each.key}-")  # as yolo-pose replaces yolo
            if is_refined or (each.only_on_request and each.key != data.format):
                continue
            for found in each.find(tree):
                path = found.place.path
                export = found.export or found.place.path
                findings.sources += found.sources
                if found.passed_over and found.place.part is None:
                    findings.passed_over[path] = found.passed_over
                elif found.passed_over:
                    findings.problems.append(Problem(_PASSED_OVER, f"{path}: {found.passed_over}"))
                else:
                    name = found.split
                    if split and found.split == WHOLE:
                        name = split
                        export = tree.root.parent
                    yield Batch(
                        each,
                        found.place,
                        names=data.classes,
                        skips_unlabelled=data.unlabelled == "skip",
                        split=str(name),
                        export=export,
                        root=tree.root,
                    )

    def _refusal(self, path: Path, tree: Tree, found: Discovery[AnySplit]) -> str:
        """Returns the error message for a path in which no labels of this kind were found."""
        files = [tree.only] if tree.only else [f for fs in tree.folders.values() for f in fs]
        unsupported_files = ((file, name) for file in files if (name := format_of(file)))
        causes = [f"{file.name} {reason}." for file, reason in found.passed_over.items()]
        causes += [f"{problem.message}." for problem in found.problems]
        causes += [f"{folder.name}: {reason}." for folder, reason in tree.closed.items()]
        if first := next(unsupported_files, None):
            causes = [f"{first[0].name} is in a format that cmt-dense does not read: {first[1]}."]
        elif strays := tree.labels({".json", ".xml", ".csv"}):
            causes += [f"{strays[0].name} holds none that can be read."]
        return " ".join(
            [f"{path}: found no {self.noun}.", *causes[:1], f"Expected {self.expected}"]
        )


_NAMES = [each.name for each in OBJECT_FORMATS if not each.only_on_request]
OBJECTS = LabelKind(
    "labelled objects",
    f"labels in one of {', '.join(_NAMES)}",
    OBJECT_FORMATS,
    ObjectSplit,
    "no labels that were read name it",
    MASK_FORMATS[:1],
)
MASKS = LabelKind[ListedSplit[Pair]](
    "images and masks, which semantic segmentation needs",
    f"{EXPECTED}; or objects with polygons",
    MASK_FORMATS,
    ListedSplit,
    "it is no image or mask of a split's pairs",
)
CLASSES = LabelKind[ListedSplit[Example]](
    "folder for each class",
    "cat/, dog/ and so on, either there or inside train/ and val/",
    CLASS_FORMATS,
    ListedSplit,
    "it is in no class's folder of a split",
)
# The kind of labels that each task reads. The tasks know this too, but they import PyTorch.
KINDS: dict[str, LabelKind] = {
    "detection": OBJECTS,
    "instance": OBJECTS,
    "semantic": MASKS,
    "classification": CLASSES,
}


def find_any(data: DataSource, kinds: Sequence[LabelKind] = (OBJECTS, MASKS, CLASSES)) -> LabelKind:
    """Returns the first of `kinds` that every path of `data` holds."""
    refusals: list[UserError] = []
    for kind in kinds:
        # Any folder of folders would pass as classes.
        if kind is CLASSES and refusals and any(map(_holds_labels, data.paths)):
            break
        try:
            kind.search(data)
        except NoLabelsFound as error:
            refusals.append(error)
        else:
            return kind
    others = ". Nor does it hold images/ with masks/, or a folder for each class"
    raise UserError(f"{refusals[0]}{others if len(kinds) > 1 else ''}")


def _holds_labels(path: Path) -> bool:
    tree = Tree.of(path.resolve())
    if any(map(format_of, tree.labels({".json", ".xml", ".txt", ".csv"}))):
        return True
    formats: list[Format] = [*OBJECT_FORMATS, MASK_FORMATS[0]]
    return any(list(each.find(tree)) for each in formats)


def kind_of(paths: Sequence[Path], options: LabelOptions, task: str | None) -> LabelKind:
    data = DataSource(tuple(paths), options.format, (), options.unlabelled)
    if task is not None:
        return find_any(data, [KINDS[task]])
    if options.format == MASKS.formats[0].key or options.ignore_index is not None:
        return find_any(data, [MASKS])
    if options.classes is not None:
        return OBJECTS if _is_nameless(data) else find_any(data, [MASKS])
    return find_any(data)


def data_for(kind: LabelKind, paths: Sequence[Path], options: LabelOptions) -> DataSource:
    """Returns the data source. --classes names objects' classes only if their labels do not."""
    data = DataSource(tuple(paths), options.format, (), options.unlabelled)
    if kind is MASKS or (options.classes, options.ignore_index) == (None, None):
        return data
    if kind is not OBJECTS or options.ignore_index is not None or not _is_nameless(data):
        raise UserError(
            "--classes and --ignore-index describe the masks of semantic segmentation. "
            f"{data} is read as another kind of labels, which name their classes"
        )
    words = options.class_words or []
    is_one_name = len(words) == 1 and not re.search(r",|\.(txt|csv|names)$", words[0], re.I)
    given = words if is_one_name else read_classes(words)
    names = given.names if isinstance(given, ClassTable) else given
    return data._replace(classes=tuple(cast("Sequence[str]", names)))


def _is_nameless(data: DataSource) -> bool:
    with suppress(UserError):
        batches = (batch for split in OBJECTS.find(data).values() for batch in split.batches)
        return any(batch.parse().is_nameless() for batch in batches)
    return False
