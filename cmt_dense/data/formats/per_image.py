"""What the formats share that have a label file for each image."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cmt_dense.data.files import existing, files_under, is_image, read_lines, tails
from cmt_dense.data.formats.base import Found, Place
from cmt_dense.data.formats.one_file import export_of
from cmt_dense.data.labels.collector import Collector
from cmt_dense.data.labels.objects import CocoFile
from cmt_dense.data.names import SPLIT_NAMES, WHOLE, folded, split_named_in, split_of_path
from cmt_dense.data.once import once
from cmt_dense.data.tree import Tree
from cmt_dense.errors import UserError

_LABEL_FOLDERS = ("annotations", "labels", "label_2")
_LIST_FOLDERS = ("ImageSets/Main", "ImageSets", ".")
# The last one that is there wins.
_LIST_NAMES = {**SPLIT_NAMES, "train": ("trainval", *SPLIT_NAMES["train"])}
_NO_PHOTOS = ("segmentation", "image_3", "prev_2", "prev_3")  # VOC's masks, and KITTI's other views


@dataclass(frozen=True)
class PerImage:
    """A place's path holds the images, and its part is a folder of label files, or a list."""

    suffix: str
    recognises: Callable[[Tree, Path], bool]
    add: Callable[[Collector, Path, Tree], None]  # one file's image and objects

    def find(self, tree: Tree) -> Iterator[Found]:
        groups = defaultdict(list)
        for file in [] if tree.only else tree.labels({self.suffix}):
            if self._is_ours(tree, file):
                groups[tree.batch_of(file.parent, _LABEL_FOLDERS)].append(file)
        homes = {unit: _home(tree, unit, files) for unit, files in groups.items()}
        for home in dict.fromkeys(homes.values()):
            units = [unit for unit in homes if homes[unit] == home]
            lists = split_lists(home)
            for split, file in lists.items():
                yield Found(Place(home, file.relative_to(home).as_posix(), home), split)
            for unit in [] if lists else units:
                split = tree.split_of(unit)
                if not any(up in groups and tree.split_of(up) == split for up in unit.parents):
                    place = Place(home, unit.relative_to(home).as_posix(), home)
                    yield Found(place, split, export_of(tree, unit))

    def read(self, place: Place) -> CocoFile:
        tree, part = Tree.of(place.path), place.path / str(place.part)
        collector = Collector(part, place.path)
        if part.is_dir():
            below = files_under(part, {self.suffix})
            files = [f for f in below if split_of_path(f.parent.relative_to(part).parts) == WHOLE]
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
            stem = folded(str(Path(name).with_suffix("")) if is_image(Path(name)) else name)
            if found := next((by_name[tail] for tail in tails(stem) if tail in by_name), None):
                files.append(found)
            elif split_named_in(listing.stem) != "test":  # whose labels are often withheld
                collector.fail(f"{listing}: lists {name}, which has no {self.suffix} file")
        return files


def split_lists(folder: Path) -> dict[str, Path]:
    """Files such as train.txt, which name the images of a split."""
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
    """The file's own name comes first: the `written` one goes stale when people rename a pair."""
    name, split = Path(*tails(written.strip())[-1:]), tree.split_of(file.parent)

    def namesakes(stem: str) -> list[Path]:
        return [
            image
            for image in tree.images.get(folded(stem), ())
            if split == WHOLE or tree.split_of(image.parent) in (split, WHOLE)
            if not any(part.lower().startswith(_NO_PHOTOS) for part in tree.parts(image.parent)[:2])
        ]

    def nearness(image: Path) -> tuple[bool, int, bool]:
        shared = {*map(folded, image.parent.parts)} & {*map(folded, file.parent.parts)}
        return image.parent == file.parent, len(shared), folded(image.name) == folded(name.name)

    stem = Path(file.stem).stem if is_image(Path(file.stem)) else file.stem  # a.jpg.xml
    if not (found := namesakes(file.stem) or namesakes(stem) or namesakes(name.stem)):
        raise UserError(
            f"{file}: has no image of its name{f', nor is {name} there' * bool(written)}"
        )
    first, *others = sorted(found, key=nearness, reverse=True)
    if others and nearness(others[0]) == nearness(first):
        raise UserError(f"{file}: could belong to {first} or to {others[0]}")
    return first


def _home(tree: Tree, unit: Path, files: Sequence[Path]) -> Path:
    """The nearest folder that holds most of the images, or the split lists too."""
    stems = [tree.images.get(folded(file.stem), ()) for file in files[:: len(files) // 50 + 1]]
    above = [path for path in (unit, *unit.parents) if path.is_relative_to(tree.root)]
    for folder, parent in zip(above, [*above[1:], None], strict=True):
        inside = f"{folder}{os.sep}"
        if 2 * sum(any(str(i).startswith(inside) for i in each) for each in stems) > len(stems):
            return parent if parent and folder == unit and split_lists(parent) else folder
    return tree.root
