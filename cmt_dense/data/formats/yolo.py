"""YOLO's and Darknet's format: a text file of boxes or polygons for each image."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from cmt_dense.data.cache import once
from cmt_dense.data.files import (
    IMAGE_SUFFIXES,
    existing,
    files_under,
    is_data,
    is_image,
    read_bytes,
    read_lines,
    tails,
)
from cmt_dense.data.formats.base import (
    IMAGE_FOLDERS,
    PROBED_FILES,
    Format,
    Found,
    Place,
    export_of,
    split_lists,
)
from cmt_dense.data.formats.dota import is_dota
from cmt_dense.data.formats.kitti import is_kitti
from cmt_dense.data.formats.unsupported import format_of
from cmt_dense.data.labels.collector import Collector
from cmt_dense.data.labels.objects import CocoFile, number
from cmt_dense.data.names import WHOLE, folded, split_called, split_named_in
from cmt_dense.data.problems import MISSING
from cmt_dense.data.tree import Tree, split_below
from cmt_dense.errors import UserError
from cmt_dense.files import head
from cmt_dense.media.header import Size

YAML_SUFFIXES = (".yaml", ".yml")
SETTINGS_SUFFIXES = (*YAML_SUFFIXES, ".data")
_MOST_CLASSES = 100_000

_LABEL_FOLDERS = ("labels", "label", "annotations")
_NAME_LISTS = re.compile(r"(?i)(_?classes|labels|names)\.txt|.+\.(names|labels)")
_SETTING = re.compile(r"""(?m)^[{\s"']*(names|nc|train)["']?\s*[:=]""")
_PLACEHOLDERS = ("../valid/images", "../test/images")  # Roboflow lists these even if absent
_LINE = re.compile(r"(#.*\s+)*\d+(\.0*)?\s+[-+.\d]")

_MOST_NUMBERED_CLASSES = 10_000
_SLACK = 0.02  # how far a keypoint may lie outside its box, as a share of the image


@dataclass(frozen=True)
class Settings:
    """The contents of a YOLO data.yaml, or of a Darknet .data file."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        if path.suffix.lower() not in YAML_SUFFIXES:
            pairs = (line.partition("=") for line in read_lines(path) if not line.startswith("#"))
            return cls(path, {key.strip(): value.strip() for key, _, value in pairs})
        try:
            # Every scalar stays text, so classes named `no` and `007` keep their names.
            values = yaml.load(read_bytes(path), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            cause = " ".join(str(error).split())
            raise UserError(f"{path}: not readable as YAML ({cause})") from error
        if not isinstance(values, dict):
            raise UserError(f"{path}: not a YOLO data file, which maps `train`, `val` and `names`")
        return cls(path, values)

    def split_keys(self) -> dict[str, str]:
        listed = (key for key, value in self.values.items() if value not in ("", "null", "~", []))
        return {split: key for key in listed if (split := split_named_in(key))}

    def task(self) -> str | None:
        """Returns Ultralytics' name for the task. We write it as a comment, for CVAT's sake."""
        noted = re.match(r"# task: (\w+)", head(self.path))
        return "pose" if "kpt_shape" in self.values else self.values.get("task", noted and noted[1])

    def names_file(self) -> Path | None:
        names = self.values.get("names")
        return self.require("names", names) if names and isinstance(names, str) else None

    def names(self) -> dict[int, str] | None:
        names = self.values.get("names")
        field = "nc" if "nc" in self.values else "classes"
        count = str(self.values.get(field, ""))
        if file := self.names_file():
            names = {str(label): name for label, name in read_names(file).items()}
        if not names:
            is_counted = count.isdecimal() and int(count) <= _MOST_CLASSES
            return {label: str(label) for label in range(int(count))} if is_counted else None
        if isinstance(names, list):
            names = {str(label): name for label, name in enumerate(names)}
        if not all(key.isdecimal() and isinstance(name, str) for key, name in names.items()):
            raise UserError(
                f"{self.path}: `names` must list the classes, or map their numbers to them"
            )
        if count.isdecimal() and int(count) != len(names):
            raise UserError(
                f"{self.path}: `{field}` is {count}, but `names` has {len(names)} classes"
            )
        return {int(key): name for key, name in names.items()}

    def entries(self, key: str) -> list[str]:
        entries = self.values.get(key, [])
        entries = entries if isinstance(entries, list) else [entries]
        if not all(isinstance(entry, str) for entry in entries):
            raise UserError(f"{self.path}: `{key}` must be a path, or a list of paths")
        return entries

    def require(self, key: str, entry: str) -> Path:
        if (found := self.resolve(entry)) is None:
            under = f" under {root}" if (root := self.values.get("path")) else ""
            raise UserError(f"{self.path}: `{key}` names {entry}, which does not exist{under}")
        return found

    def resolve(self, entry: str) -> Path | None:
        """Finds an entry under the `path` setting, as Ultralytics does.

        If `path` belongs to another machine, looks in the settings file's folder instead.
        """
        root = str(self.values.get("path") or "").replace("\\", "/")
        if root and (base := existing(Path(os.path.normpath(self.path.parent / root)))):
            found = resolve(base, entry)
            # `path: ..` or `path: ../datasets` may lead somewhere by chance.
            if found or base.is_relative_to(self.path.parent):
                return found
        return resolve(self.path.parent, entry)


def resolve(folder: Path, entry: str) -> Path | None:
    """Finds an entry in `folder`, despite Roboflow's needless ../ or another machine's path."""
    entry = entry.replace("\\", "/")
    for candidate in (entry.removeprefix("../"), entry):
        if found := existing(Path(os.path.normpath(folder / candidate))):
            return found
    for tail in tails(entry):
        if found := existing(folder / tail):
            return found
        # A shorter tail could match another split's images, or another file of the same name.
        if split_called(tail.partition("/")[0]) or existing(folder / Path(tail).parent):
            break
    return None


def read_names(path: Path) -> dict[int, str]:
    """Returns the classes by line number, from 0. A blank line uses up a number."""
    return {label: name for label, name in enumerate(read_lines(path)) if name}


def label_file(image: Path) -> Path | None:
    """Returns an image's label file, or None.

    Looks in labels/ in place of the last images/ on its path, beside it, and in a labels/ nearby.
    """
    *folders, name = image.with_suffix(".txt").parts
    last = max((n for n, part in enumerate(folders) if part.lower() in IMAGE_FOLDERS), default=0)
    mirrored = [(*folders[:last], x, *folders[last + 1 :]) for x in _LABEL_FOLDERS] if last else []
    for parts in (*mirrored[:1], folders, *mirrored[1:], (*folders, "labels")):
        if found := existing(Path(*parts, name)):
            return found
    return existing(folder / name) if (folder := _labels_beside(image.parent)) else None


def _labels_beside(images: Path) -> Path | None:
    """Returns the labels/ beside a folder such as photos/, if no other sibling holds images."""

    def search() -> Path | None:
        siblings = [path for path in sorted(images.parent.iterdir()) if path.is_dir()]
        labels = [path for path in siblings if path.name.lower() in (*_LABEL_FOLDERS, "txt")]
        others = (path for path in siblings if path != images and is_data(path.name))
        is_alone = labels and not any(files_under(path, IMAGE_SUFFIXES) for path in others)
        return labels[0] if is_alone else None

    return once((_labels_beside, images), search) if os.access(images.parent, os.R_OK) else None


def find(tree: Tree) -> Iterator[Found]:
    described = _described_folders(tree)
    if tree.only and not described:
        return
    unlisted = defaultdict(list)
    for folder, files in described.items():
        if files[0].suffix.lower() in SETTINGS_SUFFIXES and (found := _from_settings(tree, files)):
            yield from found
            described[folder] = []
    if tree.only and not any(described.values()):
        return
    for folder in _labelled_folders(tree):
        home = next((up for up in (folder, *folder.parents) if up in described), None)
        # Where a settings file names the splits, the folders that it omits are not read.
        if home is None or described[home]:
            unlisted[home].append(folder)
    for home, folders in unlisted.items():
        yield from _from_folders(tree, described[home][0] if home else None, home, folders)


def _described_folders(tree: Tree) -> dict[Path, list[Path]]:
    """Maps folders to their settings files or, if they have none, to their class name files."""
    settings = defaultdict(list)
    names = defaultdict(list)
    for file in tree.labels(SETTINGS_SUFFIXES):
        if tree.only or file.name.lower() == "data.yaml" or _SETTING.search(head(file)):
            settings[file.parent].append(file)
    for file in tree.labels({".txt", ".names", ".labels"}):
        if _NAME_LISTS.fullmatch(file.name) and not format_of(file):
            parts = [part.lower() for part in tree.parts(file.parent)]
            depth = parts.index("labels") if "labels" in parts else len(parts)
            names[tree.root.joinpath(*tree.parts(file)[:depth])].append(file)
    return {**names, **settings}


def _from_settings(tree: Tree, files: Sequence[Path]) -> list[Found]:
    """Returns the splits that a folder's settings file names, if it names any."""
    path, *others = [file for file in files if file.stem.lower() == "data"] or files
    if not (tree.only or path.stem.lower() == "data" or _labelled_folders(tree)):
        return []  # the settings belong to another program
    if others and others[0].suffix == path.suffix:
        raise UserError(
            f"{path.parent}: has both {path.name} and {others[0].name}. Name the right one: "
            f"--data FILE{path.suffix}"
        )
    settings = Settings.read(path)
    found = []
    trained = list(map(settings.resolve, settings.entries(settings.split_keys().get("train", ""))))
    for split, key in settings.split_keys().items():
        place = Place(path, key, path.parent)
        entries = settings.entries(key)
        paths = list(map(settings.resolve, entries))
        has_folder = any(split_called(each.name) == split for each in path.parent.iterdir())
        if paths == [None] and entries[0] in _PLACEHOLDERS and not has_folder:
            continue
        # Ultralytics insists on `val`, so a set without one names its training images again.
        if split != "train" and all(paths) and paths == trained:
            continue
        is_empty = all(p and p.is_dir() and not files_under(p, IMAGE_SUFFIXES) for p in paths)
        is_empty |= all(p and p.is_file() and not head(p) for p in paths)
        reason = f"`{key}` names {entries[0]}, which holds no images" if is_empty else None
        found.append(Found(place, split, passed_over=reason))
    if found and all(each.passed_over for each in found):
        raise UserError(f"{path}: {found[0].passed_over}")
    return found


def _labelled_folders(tree: Tree) -> list[Path]:
    """Returns the folders that hold images with YOLO label files."""
    texts = [
        file for files in tree.folders.values() for file in files if file.suffix.lower() == ".txt"
    ]
    stems = {folded(text.stem) for text in texts}
    if not stems:
        return []
    found = []
    for folder, files in tree.folders.items():
        images = (file for file in files if is_image(file) and folded(file.stem) in stems)
        filled = (file for file in map(label_file, images) if file and head(file))
        probed = [file for file, _ in zip(filled, range(PROBED_FILES), strict=False)]
        lines = (f for f in probed if _LINE.match(head(f)) and not format_of(f))
        if any(not is_kitti(tree, file) and not is_dota(tree, file) for file in lines):
            found.append(folder)
    return found


def _from_folders(
    tree: Tree, names: Path | None, home: Path | None, folders: Sequence[Path]
) -> Iterator[Found]:
    """Yields the splits of labelled folders that no settings file lists.

    `Place.path` is the file of class names, or else the root folder. `Place.part` is relative to
    that file's folder, or to the root.
    """
    base = names.parent if names else tree.root
    lists = split_lists(home or tree.root)
    first_lines = [re.split(r"[\r\n]", head(file))[0].strip() for file in lists.values()]
    if lists and all(is_image(Path(line)) for line in first_lines):
        for split, file in lists.items():
            yield Found(Place(names or base, os.path.relpath(file, base), base), split)
        return
    units = dict.fromkeys(tree.batch_of(folder, IMAGE_FOLDERS) for folder in folders)
    for unit in units:
        split = tree.split_of(unit)
        if not any(up in units and tree.split_of(up) == split for up in unit.parents):
            place = Place(names or base, os.path.relpath(unit, base), base)
            yield Found(place, split, export_of(tree, unit))


class _Line(NamedTuple):
    origin: str
    label: float
    values: list[float]


def read(place: Place, long_lines: str | None = None) -> CocoFile:
    """Reads one split. `long_lines` says what lines longer than a box are: "pose" or "segment"."""
    path = place.path
    part = str(place.part)
    settings = Settings.read(path) if path.suffix.lower() in SETTINGS_SUFFIXES else None
    names = settings.names() if settings else None if path.is_dir() else read_names(path)
    collector = Collector(path, path if path.is_dir() else path.parent)
    if settings:
        collector.sources += filter(None, [settings.names_file()])
        long_lines = long_lines or settings.task()
    labelled = {}
    for image in _images(collector, settings, part):
        with collector.reading(image):
            labelled[image] = _lines(collector, image)
    lines = [line for listed in labelled.values() for line in listed]
    is_tracked = long_lines != "pose" and _ends_in_track_ids(lines)
    if long_lines is None and not is_tracked:
        _require_unambiguous(lines)
    most = max(
        (int(line.label) for line in lines if line.label < _MOST_NUMBERED_CLASSES), default=-1
    )
    collector.declare({n: str(n) for n in range(most + 1)} if names is None else names)
    for image, listed in labelled.items():
        with collector.reading(image):
            collector.add_image(image)
            if not (listed or label_file(image)):
                collector.mark_unlabelled()
            for line in listed:
                with collector.reading_object(line.origin):
                    _add(collector, line, long_lines == "pose", is_tracked)
    return collector.finish()


def _images(collector: Collector, settings: Settings | None, part: str) -> list[Path]:
    images: list[Path] = []
    if settings and part in settings.split_keys().values():
        paths = [settings.require(part, entry) for entry in settings.entries(part)]
    elif (place := Path(os.path.normpath(collector.folder / part))).is_dir():
        below = files_under(place, IMAGE_SUFFIXES)
        return [i for i in below if split_below(place, i.parent) == WHOLE]
    else:
        paths = [place]
    for path in paths:
        if path.is_dir():
            images += files_under(path, IMAGE_SUFFIXES)
            continue
        collector.sources.append(path)
        for line in filter(None, read_lines(path)):
            if image := resolve(path.parent, line) or (settings and settings.resolve(line)):
                images.append(image)
            else:
                collector.fail(f"{path}: lists {line}, which does not exist", MISSING)
    return list(dict.fromkeys(images))


def _lines(collector: Collector, image: Path) -> list[_Line]:
    if (file := label_file(image)) is None:
        return []
    collector.sources.append(file)
    lines = []
    for row, text in enumerate(read_lines(file), 1):
        if text and not text.startswith("#"):
            with collector.reading_object(origin := f"{file}: line {row}"):
                label, *values = (number(word, "value") for word in text.split())
                lines.append(_Line(origin, label, values))
    return lines


def _add(collector: Collector, line: _Line, boxes_only: bool, is_tracked: bool) -> None:
    _, label, values = line
    if label not in collector.classes:
        raise ValueError(
            f"has class {label:g}, which is not among the {len(collector.classes)} names"
        )
    extras = {"track": is_tracked and _has_track_id(values)}
    values = values[:-1] if extras["track"] else values
    if boxes_only:
        extras["keypoints or other values"] = len(values) > 4
        values = values[:4]
    elif len(values) % 2 == 1 and len(values) > 4 and 0 <= values[-1] <= 1:
        extras["score"] = True
        values = values[:-1]
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"has {len(values)} numbers after its class; a box has 4, and a polygon 6, 8 or more"
        )
    if max(values) > 2:
        raise ValueError(f"holds {max(values):g}, but YOLO's values are fractions of the image")
    size: Size = collector.size
    points = [value * size[position % 2] for position, value in enumerate(values)]
    if len(points) > 4:
        return collector.add(int(label), mask=[points], extras=extras)
    x, y, width, height = points
    collector.add(int(label), box=[x - width / 2, y - height / 2, width, height], extras=extras)


def _has_track_id(values: Sequence[float]) -> bool:
    return len(values) > 4 and values[-1] >= 1 and values[-1].is_integer() and max(values[:-1]) < 2


def _ends_in_track_ids(lines: Sequence[_Line]) -> bool:
    """Whether a tracker wrote the lines. An id of 1 alone could be a point on the bottom edge."""
    ids = [line.values[-1] for line in lines if _has_track_id(line.values)]
    return 2 * len(ids) > len(lines) and max(ids) > 1


def _require_unambiguous(lines: Sequence[_Line]) -> None:
    lengths = {len(line.values) for line in lines}
    long = [line for line in lines if len(line.values) > 5]
    if long and all(len(line.values) == 6 and line.values[-1] == 1 for line in long):
        raise UserError(
            f"{long[0].origin}, like the others, could be a box with a score and a track id, or a "
            "triangle. Pass --format yolo-boxes to read the boxes, or --format yolo-polygons"
        )
    if len(lengths) != 1 or (extra := max(lengths) - 4) < 2:
        return
    for step in (2, 3):
        if extra % step == 0 and all(_holds_keypoints(line.values, step) for line in lines):
            raise UserError(
                f"{lines[0].origin}, like every other, could be a box with {extra // step} "
                "keypoint(s), or a polygon. Pass --format yolo-pose to read the boxes, or "
                "--format yolo-polygons"
            )


def _holds_keypoints(values: Sequence[float], step: int) -> bool:
    x, y, width, height = values[:4]
    if max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.5 + _SLACK:
        return False
    points = (values[n : n + 2] for n in range(4, len(values), step))
    return all(
        u == v == 0 or max(abs(u - x) - width / 2, abs(v - y) - height / 2) < _SLACK
        for u, v in points
    )


FORMAT = Format("YOLO", "yolo", find, read)
# The others let --format say whether ambiguous lines hold boxes with more values, or polygons.
FORMATS = [
    FORMAT,
    Format(
        "YOLO boxes", "yolo-boxes", find, partial(read, long_lines="pose"), only_on_request=True
    ),
    Format("YOLO pose", "yolo-pose", find, partial(read, long_lines="pose"), only_on_request=True),
    Format(
        "YOLO polygons",
        "yolo-polygons",
        find,
        partial(read, long_lines="segment"),
        only_on_request=True,
    ),
]
