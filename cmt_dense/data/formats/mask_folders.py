"""Images, each with a mask of the same name in another folder, or beside it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import NamedTuple

from cmt_dense.data.cache import once
from cmt_dense.data.files import IMAGE_SUFFIXES, existing, files_under, is_image, read_lines, walk
from cmt_dense.data.formats.base import Format, Found, Listing, Place
from cmt_dense.data.labels.class_table import table_file
from cmt_dense.data.labels.named_masks import NamedMask
from cmt_dense.data.names import SPLIT_NAMES, WHOLE, folded
from cmt_dense.data.problems import MISSING, Problem
from cmt_dense.data.tree import Tree
from cmt_dense.errors import UserError

_IMAGE_FOLDERS = ("images", "img_dir", "leftimg8bit", "jpegimages", "image", "imgs", "img")
_MASK_FOLDERS = (
    *("annotations", "masks", "ann_dir", "labels", "gtfine", "segmentationclass"),
    *("annotation", "mask", "label", "annot", "ann", "gt", "groundtruth", "ground_truth", "seg"),
)
# What a mask's name may add to its image's, in order of preference.
_MASK_ENDINGS = ("", "_mask", "_gtfine_labelids", "_gtfine_labeltrainids")
_MASK_WORDS = "masks?|labels?|gt|seg|segmentation|annot|annotation"
_ROLE = r"(?:^|[-_. ])(?:{})(?=$|[-_. \d])"
_IS_MASK = re.compile(_ROLE.format(_MASK_WORDS))
_ANY_ROLE = re.compile(_ROLE.format(f"{_MASK_WORDS}|images?|img|sat|rgb") + "|_l$")
EXPECTED = "images/ with masks/ or annotations/, each whole or split into train/ and val/"


class Pair(NamedTuple):
    image: Path
    mask: Path | NamedMask


class _Layout(NamedTuple):
    images: Path
    masks: Path
    names: Path | None = None  # VOC's list of a split's images


def _find(tree: Tree) -> Iterator[Found]:
    if tree.only:
        return
    taken: set[Path] = set()
    for folder in tree.folders:
        if taken.isdisjoint((folder, *folder.parents)):
            layouts = _layouts(folder)
            sources = tuple(filter(None, [table_file(folder)]))
            for name, layout in layouts.items():
                yield Found(Place(folder, name, folder), name, sources=sources)
                for used in layout[:2]:
                    taken.add(folder.joinpath(*used.relative_to(folder).parts[:1]))


def _read(place: Place) -> Listing[Pair]:
    """Pairs each image with the mask of the same name. An image without one is a fatal problem."""
    root = place.path
    split = str(place.part)
    if (layout := _layouts(root).get(split)) is None:
        raise UserError(f"{root}: found no {split} split of images and masks. Expected {EXPECTED}")
    images = _files_by_name(layout.images)
    masks = _files_by_name(layout.masks)
    if layout.images == layout.masks:
        images, masks = _images_and_masks(images)
    listed = map(folded, filter(None, read_lines(layout.names))) if layout.names else images
    pairs = []
    problems = []
    paired = _paired(images, masks)
    for name in listed:
        if name not in images:
            message = f"{layout.names}: lists {name}, which is not in {layout.images}"
            problems.append(Problem(MISSING, message, fatal=True))
        elif name not in paired:
            message = f"{images[name]}: has no mask of the same name in {layout.masks}"
            problems.append(Problem("Images without a mask", message, fatal=True))
        else:
            pairs.append(Pair(images[name], paired[name]))
    if not pairs and not problems:
        raise UserError(f"{layout.images}: holds no images for {split}")
    return Listing(pairs, problems, (layout.names,) if layout.names else ())


def _paired(images: Mapping[str, Path], masks: Mapping[str, Path]) -> dict[str, Path]:
    """Maps images to masks by name, or else by the name without words like "image" and "mask"."""

    def bare(name: str) -> str:
        folder, slash, stem = name.rpartition("/")
        return folder + slash + _ANY_ROLE.sub("", stem).strip("-_. ")

    by_bare = {bare(name): path for name, path in masks.items()}
    uses = Counter(map(bare, [*images, *masks]))
    paired = {}
    for name in images:
        names = (name.removesuffix("_leftimg8bit") + ending for ending in _MASK_ENDINGS)
        mask = next((masks[each] for each in names if each in masks), None)
        if mask := mask or (by_bare.get(bare(name)) if uses[bare(name)] == 2 else None):
            paired[name] = mask
    return paired


def _images_and_masks(files: Mapping[str, Path]) -> tuple[dict[str, Path], dict[str, Path]]:
    """Separates the files of one folder into images and masks, by their names."""
    masks = {name: path for name, path in files.items() if name.endswith("_mask")}
    masks = masks or {n: p for n, p in files.items() if _IS_MASK.search(n.rpartition("/")[2])}
    return {name: path for name, path in files.items() if name not in masks}, masks


def _layouts(folder: Path) -> dict[str, _Layout]:
    places = {split: place for split in SPLIT_NAMES if (place := _split_place(folder, split))}
    return places or ({WHOLE: whole} if (whole := _place_in(folder)) else {})


def _split_place(folder: Path, split: str) -> _Layout | None:
    inside = _inside(folder)[0]
    if not inside:
        return None
    for name in SPLIT_NAMES[split]:
        for images, masks in _pairs_of_folders(inside):
            photos, labels = (_inside(each)[0].get(name) for each in (images, masks))
            if photos and labels and _holds_images(labels):
                return _Layout(photos, labels)
        names = "imagesets" in inside and existing(inside["imagesets"] / f"Segmentation/{name}.txt")
        if names and (whole := _place_in(folder)):
            return whole._replace(names=names)
        if name in inside and (own := _place_in(inside[name])):
            return own
        # Layouts such as train/ and trainannot/, or train_images/ and train_masks/.
        rests = {
            key.replace(name, "", 1).strip("-_ "): inside[key] for key in inside if name in key
        }
        for images, masks in _pairs_of_folders({"images": rests.pop("", None), **rests}):
            if _holds_images(masks):
                return _Layout(images, masks)
    return None


def _place_in(folder: Path) -> _Layout | None:
    inside, files = _inside(folder)
    for images, masks in _pairs_of_folders(inside):
        if _holds_images(masks):
            return _Layout(images, masks)
    beside = _images_and_masks({folded(file.stem): file for file in files if is_image(file)})
    return (
        _Layout(folder, folder)
        if beside[1] and 2 * len(_paired(*beside)) >= len(beside[1])
        else None
    )


def _pairs_of_folders(inside: Mapping[str, Path | None]) -> Iterator[tuple[Path, Path]]:
    images, masks = (filter(None, map(inside.get, n)) for n in (_IMAGE_FOLDERS, _MASK_FOLDERS))
    return product(images, masks)


def _inside(folder: Path) -> tuple[dict[str, Path], list[Path]]:
    """Returns a folder's subfolders, by case-folded name, and its files."""

    def listed() -> tuple[dict[str, Path], list[Path]]:
        if (own := next(walk(folder), None)) is None:
            return {}, []
        others = sorted({*folder.iterdir()} - {*own[1]})
        return {folded(path.name): path for path in others if path.is_dir()}, own[1]

    return once(("inside", folder), listed)


def _holds_images(folder: Path) -> bool:
    """Whether a folder holds images. A detection set's labels/ or annotations/ holds none."""
    return any(is_image(file) for _, files in walk(folder) for file in files)


def _files_by_name(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in files_under(folder, IMAGE_SUFFIXES):
        other = files.setdefault(folded(path.relative_to(folder).with_suffix("").as_posix()), path)
        if other != path:
            raise UserError(f"{path}: has the name of {other.name}, so pairing is ambiguous")
    return files


FORMAT = Format("images and masks", "masks", _find, _read, is_implied=True)
