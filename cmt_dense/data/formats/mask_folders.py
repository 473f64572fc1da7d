"""Images, each with a mask of the same name in another folder."""

from itertools import product
from pathlib import Path
from typing import NamedTuple

from cmt_dense.data.files import IMAGE_SUFFIXES, SPLIT_NAMES, WHOLE, files_under, read_lines
from cmt_dense.data.formats.base import Format, Listing, Place
from cmt_dense.data.problems import Problem
from cmt_dense.errors import UserError

_IMAGE_FOLDERS = ("images", "img_dir", "leftImg8bit", "JPEGImages")
_MASK_FOLDERS = ("annotations", "masks", "ann_dir", "labels", "gtFine", "SegmentationClass")
# What a mask's name may add to its image's, in order of preference.
_MASK_ENDINGS = ("", "_mask", "_gtFine_labelIds", "_gtFine_labelTrainIds")
_EXPECTED = "images/ with masks/ or annotations/, each whole or split into train/ and val/"


class Pair(NamedTuple):
    image: Path
    mask: Path


class _Layout(NamedTuple):
    images: Path
    masks: Path
    names: Path | None = None  # VOC's list of a split's images


def _find(root: Path) -> dict[str, Place]:
    return {name: Place(root, name, root) for name in _layouts(root)}


def _read(root: Path, split: str) -> Listing[Pair]:
    """Each image with the mask of the same name, and the images that have none."""
    if (place := _layouts(root).get(split)) is None:
        raise UserError(f"{root}: found no {split} split of images and masks. Expected {_EXPECTED}")
    images, masks = _files_by_name(place.images), _files_by_name(place.masks)
    if place.images == place.masks:
        images = {name: path for name, path in masks.items() if not name.endswith("_mask")}
        masks = {name: path for name, path in masks.items() if name not in images}
    listed = filter(None, read_lines(place.names)) if place.names else images
    pairs, problems = [], []
    for name in listed:
        names = (name.removesuffix("_leftImg8bit") + ending for ending in _MASK_ENDINGS)
        mask = next((masks[name] for name in names if name in masks), None)
        if name not in images:
            message = f"{place.names}: lists {name}, which is not in {place.images}"
            problems.append(Problem("Missing images", message, fatal=True))
        elif mask is None:
            message = f"{images[name]}: has no mask of the same name in {place.masks}"
            problems.append(Problem("Images without a mask", message, fatal=True))
        else:
            pairs.append(Pair(images[name], mask))
    if not pairs and not problems:
        raise UserError(f"{place.images}: holds no images for {split}")
    return pairs, problems


def _layouts(folder: Path) -> dict[str, _Layout]:
    places = {
        split: place for split in SPLIT_NAMES if (place := _split_place(folder, split)) is not None
    }
    return places or ({WHOLE: whole} if (whole := _place_in(folder)) else {})


def _split_place(folder: Path, split: str) -> _Layout | None:
    for name in SPLIT_NAMES[split]:
        for images, masks in product(_IMAGE_FOLDERS, _MASK_FOLDERS):
            place = _Layout(folder / images / name, folder / masks / name)
            if place.images.is_dir() and _holds_images(place.masks):
                return place
        names = folder / "ImageSets/Segmentation" / f"{name}.txt"
        if names.is_file() and (whole := _place_in(folder)):
            return whole._replace(names=names)
        if inside := _place_in(folder / name):
            return inside
    return None


def _place_in(folder: Path) -> _Layout | None:
    for images, masks in product(_IMAGE_FOLDERS, _MASK_FOLDERS):
        if (folder / images).is_dir() and _holds_images(folder / masks):
            return _Layout(folder / images, folder / masks)
    # As Roboflow exports them.
    return _Layout(folder, folder) if any(folder.glob("*_mask.[pP][nN][gG]")) else None


def _holds_images(folder: Path) -> bool:
    """A detection set has folders of the same names, with other files in them."""
    return folder.is_dir() and any(
        path.suffix.lower() in IMAGE_SUFFIXES for path in folder.rglob("*")
    )


def _files_by_name(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in files_under(folder, IMAGE_SUFFIXES):
        other = files.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)
        if other != path:
            raise UserError(f"{path}: has the name of {other.name}, so pairing is ambiguous")
    return files


FORMAT = Format("images and masks", _EXPECTED, _find, _read, is_implied=True)
