"""Finds YOLO's label files, and the settings or the names that go with them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from cmt_dense.data.files import IMAGE_SUFFIXES, existing, files_under, is_data, is_image
from cmt_dense.data.formats import foreign
from cmt_dense.data.formats.base import Found, Place
from cmt_dense.data.formats.kitti import is_kitti
from cmt_dense.data.formats.one_file import export_of
from cmt_dense.data.formats.per_image import split_lists
from cmt_dense.data.formats.yolo.settings import SETTINGS_SUFFIXES, Settings
from cmt_dense.data.names import folded, split_called
from cmt_dense.data.once import once
from cmt_dense.data.tree import Tree, head
from cmt_dense.errors import UserError

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
_LABEL_FOLDERS = ("labels", "label", "annotations")
_NAME_LISTS = re.compile(r"(?i)(_?classes|labels|names)\.txt|.+\.(names|labels)")
_SETTING = re.compile(r"""(?m)^[{\s"']*(names|nc|train)["']?\s*[:=]""")
_PLACEHOLDERS = ("../valid/images", "../test/images")  # which Roboflow lists in any case
_LINE = re.compile(r"(#.*\s+)*\d+(\.0*)?\s+[-+.\d]")
_PROBED = 20


def label_file(image: Path) -> Path | None:
    """In labels/ for the last images/ on its path, or beside it, or in a labels/ nearby."""
    *folders, name = image.with_suffix(".txt").parts
    last = max((n for n, part in enumerate(folders) if part.lower() in _IMAGE_FOLDERS), default=0)
    mirrored = [(*folders[:last], x, *folders[last + 1 :]) for x in _LABEL_FOLDERS] if last else []
    for parts in (*mirrored[:1], folders, *mirrored[1:], (*folders, "labels")):
        if found := existing(Path(*parts, name)):
            return found
    return existing(folder / name) if (folder := _labels_beside(image.parent)) else None


def _labels_beside(images: Path) -> Path | None:
    """For photos/ beside labels/, where no other folder's images could be meant."""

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
        # What settings do not list is left over.
        if home is None or described[home]:
            unlisted[home].append(folder)
    for home, folders in unlisted.items():
        yield from _from_folders(tree, described[home][0] if home else None, home, folders)


def _described_folders(tree: Tree) -> dict[Path, list[Path]]:
    """Each with its files of settings or, failing those, of names."""
    settings, names = defaultdict(list), defaultdict(list)
    for file in tree.labels(SETTINGS_SUFFIXES):
        if tree.only or file.name.lower() == "data.yaml" or _SETTING.search(head(file)):
            settings[file.parent].append(file)
    for file in tree.labels({".txt", ".names", ".labels"}):
        if _NAME_LISTS.fullmatch(file.name) and not foreign.format_of(file):
            parts = [part.lower() for part in tree.parts(file.parent)]
            depth = parts.index("labels") if "labels" in parts else len(parts)
            names[tree.root.joinpath(*tree.parts(file)[:depth])].append(file)
    return {**names, **settings}


def _from_settings(tree: Tree, files: Sequence[Path]) -> list[Found]:
    """Nothing if they name no splits."""
    path, *others = [file for file in files if file.stem.lower() == "data"] or files
    if not (tree.only or path.stem.lower() == "data" or _labelled_folders(tree)):
        return []  # of another program
    if others and others[0].suffix == path.suffix:
        raise UserError(
            f"{path.parent}: has both {path.name} and {others[0].name}. Name the right one: "
            f"--data FILE{path.suffix}"
        )
    settings, found = Settings.read(path), []
    for split, key in settings.split_keys().items():
        place, entries = Place(path, key, path.parent), settings.entries(key)
        paths = list(map(settings.resolve, entries))
        has_folder = any(split_called(each.name) == split for each in path.parent.iterdir())
        if paths == [None] and entries[0] in _PLACEHOLDERS and not has_folder:
            continue
        is_empty = all(p and p.is_dir() and not files_under(p, IMAGE_SUFFIXES) for p in paths)
        is_empty |= all(p and p.is_file() and not head(p) for p in paths)
        reason = f"`{key}` names {entries[0]}, which holds no images" if is_empty else None
        found.append(Found(place, split, passed_over=reason))
    if found and all(each.passed_over for each in found):
        raise UserError(f"{path}: {found[0].passed_over}")
    return found


def _labelled_folders(tree: Tree) -> list[Path]:
    """Those that hold images with label files."""
    texts = [
        file for files in tree.folders.values() for file in files if file.suffix.lower() == ".txt"
    ]
    stems, found = {folded(text.stem) for text in texts}, []
    for folder, files in tree.folders.items() if stems else ():
        images = (file for file in files if is_image(file) and folded(file.stem) in stems)
        filled = (file for file in map(label_file, images) if file and head(file))
        probed = [file for file, _ in zip(filled, range(_PROBED), strict=False)]
        lines = (f for f in probed if _LINE.match(head(f)) and not foreign.format_of(f))
        if any(not is_kitti(tree, file) for file in lines):
            found.append(folder)
    return found


def _from_folders(
    tree: Tree, names: Path | None, home: Path | None, folders: Sequence[Path]
) -> Iterator[Found]:
    """A place's path is the file of names, or else a folder. Its part lies beside or in that."""
    base = names.parent if names else tree.root
    lists = split_lists(home or tree.root)
    if lists and all(is_image(Path(head(file).splitlines()[0].strip())) for file in lists.values()):
        for split, file in lists.items():
            yield Found(Place(names or base, os.path.relpath(file, base), base), split)
        return
    units = dict.fromkeys(tree.batch_of(folder, _IMAGE_FOLDERS) for folder in folders)
    for unit in units:
        split = tree.split_of(unit)
        if not any(up in units and tree.split_of(up) == split for up in unit.parents):
            place = Place(names or base, os.path.relpath(unit, base), base)
            yield Found(place, split, export_of(tree, unit))
