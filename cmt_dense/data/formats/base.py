"""What a label format is, and the searches that several formats share."""

import gc
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar
from xml.etree import ElementTree

from cmt_dense.data.cache import once, reading_once
from cmt_dense.data.files import (
    MAX_COCO_BYTES,
    existing,
    files_under,
    is_image,
    locate,
    read_bytes,
    read_lines,
    tails,
)
from cmt_dense.data.labels.collector import Collector
from cmt_dense.data.labels.objects import CocoFile
from cmt_dense.data.names import SPLIT_NAMES, WHOLE, folded, split_named_in
from cmt_dense.data.problems import Problem
from cmt_dense.data.tree import Tree, split_below, splits_along
from cmt_dense.errors import UserError
from cmt_dense.files import head

Contents = TypeVar("Contents")
Item = TypeVar("Item")

_PROBED_IMAGES = 200
PROBED_FILES = 20

_LABEL_FOLDERS = ("annotations", "labels", "label_2", "labeltxt")
IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
_LIST_FOLDERS = ("ImageSets/Main", "ImageSets", ".")
# The last one that is there wins.
_LIST_NAMES = {**SPLIT_NAMES, "train": ("trainval", *SPLIT_NAMES["train"])}
_NO_PHOTOS = ("segmentation", "image_3", "prev_2", "prev_3")  # VOC's masks, and KITTI's other views


@dataclass(frozen=True)
class Listing(Generic[Item]):
    """The images of a format that gives each image one label: a mask, or a class."""

    items: list[Item]
    problems: list[Problem]
    sources: tuple[Path, ...] = ()  # the other files that were read
    unlabelled: tuple[Path, ...] = ()  # the images whose empty mask nobody may have drawn


class NoLabelsFound(UserError):
    """A folder holds nothing like the labels that were looked for."""


class Place(NamedTuple):
    """Where the labels and images of one split are. A run stores this to read them again."""

    path: Path  # the file or folder that the format reads
    part: str | None  # selects among the images under `path`, such as a split's name
    images: Path  # the folder that the file names in the labels are relative to


class Found(NamedTuple):
    place: Place
    split: str = WHOLE  # "train", "val" or "test", if the data says so
    export: Path | None = None  # shared by the splits of one export; by default, `place.path`
    sources: tuple[Path, ...] = ()  # the files that were read to find it
    passed_over: str | None = None  # why it is not to be read


@dataclass(frozen=True, eq=False)
class Format(Generic[Contents]):
    name: str  # as people call it, and as a run stores it
    key: str  # for --format
    find: Callable[[Tree], Iterable[Found]]  # every export of this format, at any depth
    read: Callable[[Place], Contents]
    is_implied: bool = False  # a split's paths imply it, so a run need not store its name
    has_masks: bool = True  # it can outline an object
    only_on_request: bool = False

    def parse(self, place: Place) -> Contents:
        with _without_gc(), reading_once():
            return once((self.name, place), lambda: self.read(place))


@contextmanager
def _without_gc() -> Iterator[None]:
    """Pauses garbage collection, which doubles the time to read millions of annotations.

    They hold no reference cycles, so it would free nothing.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def found_in(
    tree: Tree,
    file: Path,
    names: Callable[[], Sequence[str]],
    part: str | None = None,
    sources: tuple[Path, ...] = (),
) -> Found:
    """Describes a label file as a `Found`, with its split and its folder of images.

    `names` returns the images that `file` lists under `part`. `part` may name their split.
    """
    hint = split_named_in(part or "") or tree.split_of(file)
    images = file.parent
    with suppress(UserError):  # reading this split later raises the error
        images = _image_folder(tree, file, part, hint, names()[:_PROBED_IMAGES])
    split = WHOLE if tree.only and part is None else hint
    return Found(Place(file, part, images), split, export_of(tree, file.parent), sources)


def export_of(tree: Tree, folder: Path) -> Path:
    """Returns the parent of the deepest folder on the path that names a split, or else `folder`."""
    parts = tree.parts(folder)
    named = [n for n, split in enumerate(splits_along(tree.root, folder)) if split]
    return tree.root.joinpath(*parts[: named[-1]]) if named else folder


def read_json(path: Path, limit: int = MAX_COCO_BYTES) -> Any:
    try:
        return json.loads(read_bytes(path, limit))
    except UserError:
        raise
    except MemoryError:
        raise UserError(
            f"{path}: too large for the memory that is free. Reading takes about six times its size"
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not readable as JSON ({error})") from error


def read_xml(path: Path, limit: int = MAX_COCO_BYTES) -> ElementTree.Element:
    contents = read_bytes(path, limit)
    try:
        return ElementTree.fromstring(contents)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path}: not readable as XML ({error})") from error


def _image_folder(
    tree: Tree, file: Path, part: str | None, split: str, names: Sequence[str]
) -> Path:
    """Returns the first of the usual image folders that holds most of `names`, or a best guess."""
    own = (part or file.stem.removeprefix("instances_"), *SPLIT_NAMES.get(split, ()))
    home = file.parents[file.parent.name.lower() == "annotations"]
    usual = [parent / name for name in own for parent in (home, home / "images")]
    usual += [file.parent, *(home / name for name in ("images", "data", "JPEGImages")), home]
    usual += [tree.root / "images", tree.root]
    folders = [path for path in map(existing, dict.fromkeys(usual)) if path and path.is_dir()]

    def held(folder: Path) -> int:
        return sum(os.path.isfile(folder / name) for name in names)  # noqa: PTH113

    def held_by_other_paths(folder: Path) -> int:
        return sum(path is not None for path in locate(names, folder))

    for count in (held, held_by_other_paths):
        # Take the first, not the fullest: splits may share names, and one may have lost a few.
        if best := next((path for path in folders if 2 * count(path) > len(names)), None):
            return best
    folders += _holders(tree, file, split, names)
    counts = {folder: held_by_other_paths(folder) for folder in folders}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else home


def _holders(tree: Tree, file: Path, split: str, names: Sequence[str]) -> list[Path]:
    """Returns the folders that hold these images, nearest first, leaving out other splits'."""
    votes: Counter[Path] = Counter()
    for paths in filter(None, (tails(folded(name)) for name in names)):
        has_suffix = is_image(Path(paths[-1]))
        for image in tree.images.get(Path(paths[-1]).stem if has_suffix else paths[-1], ()):
            whole = folded((image if has_suffix else image.with_suffix("")).as_posix())
            tail = next((t for t in paths if whole.endswith(f"/{t}")), None)
            if tail and (split == WHOLE or tree.split_of(image.parent) in (split, WHOLE)):
                votes[image.parents[tail.count("/")]] += 1
    nearest = sorted(votes, key=lambda folder: -len(os.path.commonpath([folder, file])))
    return [folder for folder in nearest if 2 * votes[folder] >= max(votes.values())][:8]


@dataclass(frozen=True)
class PerImage:
    """Finds and reads a format that has one label file for each image.

    Its `Place.path` holds the images. `Place.part` is a folder of label files, or a split's list.
    """

    suffix: str
    recognises: Callable[[Tree, Path], bool]
    add: Callable[[Collector, Path, Tree], None]  # adds one file's image and objects

    def find(self, tree: Tree) -> Iterator[Found]:
        if tree.only:
            return
        groups = defaultdict(list)
        for file in tree.labels({self.suffix}):
            if self._is_ours(tree, file):
                groups[tree.batch_of(file.parent, _LABEL_FOLDERS)].append(file)
        homes = {unit: _home(tree, unit, files) for unit, files in groups.items()}
        for home in dict.fromkeys(homes.values()):
            units = [unit for unit in homes if homes[unit] == home]
            lists = split_lists(home)
            for split, file in lists.items():
                yield Found(Place(home, file.relative_to(home).as_posix(), home), split)
            if lists:
                continue
            for unit in units:
                split = tree.split_of(unit)
                if not any(up in groups and tree.split_of(up) == split for up in unit.parents):
                    place = Place(home, unit.relative_to(home).as_posix(), home)
                    yield Found(place, split, export_of(tree, unit))

    def read(self, place: Place) -> CocoFile:
        tree = Tree.of(place.path)
        part = place.path / str(place.part)
        collector = Collector(part, place.path)
        if part.is_dir():
            below = files_under(part, {self.suffix})
            files = [f for f in below if split_below(part, f.parent) == WHOLE]
            files = [file for file in files if self._is_ours(tree, file)]
        else:
            files = self._listed(tree, part, collector)
        for file in files:
            collector.sources.append(file)
            with collector.reading(file):
                self.add(collector, file, tree)
        return collector.finish(sort_classes=True)

    def _is_ours(self, tree: Tree, file: Path) -> bool:
        return once((self, file), lambda: self.recognises(tree, file))

    def _listed(self, tree: Tree, listing: Path, collector: Collector) -> list[Path]:
        by_name: dict[str, Path] = {}
        for file in tree.labels({self.suffix}):
            if self._is_ours(tree, file):
                for tail in tails(folded(file.relative_to(tree.root).with_suffix("").as_posix())):
                    by_name.setdefault(tail, file)
        collector.sources.append(listing)
        files = []
        for name in dict.fromkeys(filter(None, read_lines(listing))):
            # As written first: the stem of x.jpg.png looks like an image's whole name.
            stems = [name, os.path.splitext(name)[0]] if is_image(Path(name)) else [name]  # noqa: PTH122
            keys = (tail for stem in stems for tail in tails(folded(stem)))
            if found := next((by_name[key] for key in keys if key in by_name), None):
                files.append(found)
            elif split_named_in(listing.stem) != "test":  # test labels are often withheld
                collector.fail(f"{listing}: lists {name}, which has no {self.suffix} file")
        return files


def text_files(start: re.Pattern[str]) -> Callable[[Tree, Path], bool]:
    """Returns a test for label files that begin with `start`.

    It judges a file's whole folder, as one file may be faulty. An empty file counts if its folder
    does and an image has its name.
    """

    def recognises(tree: Tree, file: Path) -> bool:
        def holds_such() -> bool:
            heads = filter(None, map(head, files_under(file.parent, {".txt"})[: 50 * PROBED_FILES]))
            fits = [bool(start.match(text)) for text in islice(heads, PROBED_FILES)]
            return 2 * sum(fits) >= len(fits) > 0

        if not once((start, file.parent), holds_such):
            return False
        return folded(file.stem) in tree.images or bool(start.match(head(file)))

    return recognises


def split_lists(folder: Path) -> dict[str, Path]:
    """Returns, by split, the files such as train.txt that list its images."""
    for place in _LIST_FOLDERS:
        lists = {
            split: file
            for split, names in _LIST_NAMES.items()
            for name in names
            if (file := existing(folder / place / f"{name}.txt")) and file.stat().st_size
        }
        if lists:
            return lists
    return {}


def image_of(file: Path, tree: Tree, written: str = "") -> Path:
    """Returns the image that a label file belongs to.

    The file's own name is tried first, since the `written` one goes stale when a pair is renamed.
    """
    name = Path(*tails(written.strip())[-1:])
    split = tree.split_of(file.parent)

    def namesakes(stem: str) -> list[Path]:
        return [
            image
            for image in tree.images.get(folded(stem), ())
            if split == WHOLE or tree.split_of(image.parent) in (split, WHOLE)
            if not any(part.lower().startswith(_NO_PHOTOS) for part in tree.parts(image.parent)[:2])
        ]

    def nearness(image: Path) -> tuple[bool, int, bool, bool]:
        shared = {*map(folded, image.parent.parts)} & {*map(folded, file.parent.parts)}
        # Tools write previews under the same names, into folders such as AnnotationsVisualization.
        is_usual = any(part.lower() in IMAGE_FOLDERS for part in tree.parts(image.parent))
        is_named = folded(image.name) == folded(name.name)
        return image.parent == file.parent, len(shared), is_usual, is_named

    stem = Path(file.stem).stem if is_image(Path(file.stem)) else file.stem  # a.jpg.xml
    if not (found := namesakes(file.stem) or namesakes(stem) or namesakes(name.stem)):
        nor_written = f", nor is {name} there" if written else ""
        raise UserError(f"{file}: has no image of its name{nor_written}")
    first, *others = sorted(found, key=nearness, reverse=True)
    if others and nearness(others[0]) == nearness(first):
        raise UserError(f"{file}: could belong to {first} or to {others[0]}")
    return first


def _home(tree: Tree, unit: Path, files: Sequence[Path]) -> Path:
    """Returns the nearest folder at or above `unit` that holds most of the files' images.

    If that is `unit` itself and its parent holds split lists, returns the parent.
    """
    stems = [tree.images.get(folded(file.stem), ()) for file in files[:: len(files) // 50 + 1]]
    above = [path for path in (unit, *unit.parents) if path.is_relative_to(tree.root)]
    for folder, parent in zip(above, [*above[1:], None], strict=True):
        inside = f"{folder}{os.sep}"
        if 2 * sum(any(str(i).startswith(inside) for i in each) for each in stems) > len(stems):
            return parent if parent and folder == unit and split_lists(parent) else folder
    return tree.root
