"""Pairs a split's images with their masks."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

from cmt_dense.data.files import IMAGE_SUFFIXES, SPLIT_NAMES, WHOLE, files_under, read_lines
from cmt_dense.data.holdout import Holdout
from cmt_dense.data.mask_file import read_mask
from cmt_dense.data.problems import Problem, require_none_fatal
from cmt_dense.errors import UserError

__all__ = ["MaskSplit", "Pair", "find_mask_splits", "find_pairs", "read_mask"]

_IMAGE_FOLDERS = ("images", "img_dir", "leftImg8bit", "JPEGImages")
_MASK_FOLDERS = ("annotations", "masks", "ann_dir", "labels", "gtFine", "SegmentationClass")
# What a mask's name may add to its image's, in order of preference.
_MASK_ENDINGS = ("", "_mask", "_gtFine_labelIds", "_gtFine_labelTrainIds")


class Pair(NamedTuple):
    image: Path
    mask: Path


class _Place(NamedTuple):
    images: Path
    masks: Path
    names: Path | None = None  # VOC's list of a split's images


@dataclass(frozen=True)
class MaskSplit:
    folder: Path
    name: str  # "train", "val", "test" or "all"
    holdout: Holdout | None = None
    side: str | None = None  # of the holdout

    def subset(self) -> dict[str, Any] | None:
        return {"side": self.side, "holdout": self.holdout.to_config()} if self.holdout else None

    @classmethod
    def from_config(cls, folder: str, name: str, subset: Mapping[str, Any] | None) -> Self:
        subset = subset or {}
        holdout = Holdout.from_config(subset.get("holdout"))
        return cls(Path(folder), name, holdout, subset.get("side"))

    def parse(self) -> tuple[list[Pair], list[Problem]]:
        """Each image with the mask of the same name, and the images that have none."""
        places = _places(self.folder)
        if self.name not in places:
            raise UserError(_not_found(self.folder, f"{self.name} split of "))
        place = places[self.name]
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
            elif not self.holdout or self.holdout.side_of(images[name].name) == self.side:
                pairs.append(Pair(images[name], mask))
        if not pairs and not problems:
            raise UserError(f"{place.images}: holds no images for {self.side or self.name}")
        return pairs, problems

    def read(self) -> list[Pair]:
        pairs, problems = self.parse()
        require_none_fatal(problems)
        return pairs


def find_pairs(folder: Path, split: str) -> list[Pair]:
    """Every image of "train", "val" or "test", with the mask of the same name."""
    return MaskSplit(folder, split).read()


def find_mask_splits(folder: Path) -> dict[str, MaskSplit]:
    """Those of "train", "val" and "test" that are there, or else "all"."""
    if not (places := _places(folder)):
        raise UserError(_not_found(folder, ""))
    return {name: MaskSplit(folder.resolve(), name) for name in places}


def _places(folder: Path) -> dict[str, _Place]:
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder. --data takes a folder of images and masks")
    places = {
        split: place for split in SPLIT_NAMES if (place := _split_place(folder, split)) is not None
    }
    return places or ({WHOLE: whole} if (whole := _place_in(folder)) else {})


def _split_place(folder: Path, split: str) -> _Place | None:
    for name in SPLIT_NAMES[split]:
        for images, masks in product(_IMAGE_FOLDERS, _MASK_FOLDERS):
            place = _Place(folder / images / name, folder / masks / name)
            if place.images.is_dir() and _holds_images(place.masks):
                return place
        names = folder / "ImageSets/Segmentation" / f"{name}.txt"
        if names.is_file() and (whole := _place_in(folder)):
            return whole._replace(names=names)
        if inside := _place_in(folder / name):
            return inside
    return None


def _place_in(folder: Path) -> _Place | None:
    for images, masks in product(_IMAGE_FOLDERS, _MASK_FOLDERS):
        if (folder / images).is_dir() and _holds_images(folder / masks):
            return _Place(folder / images, folder / masks)
    # As Roboflow exports them.
    return _Place(folder, folder) if any(folder.glob("*_mask.[pP][nN][gG]")) else None


def _holds_images(folder: Path) -> bool:
    """A detection set has folders of the same names, with other files in them."""
    return folder.is_dir() and any(
        path.suffix.lower() in IMAGE_SUFFIXES for path in folder.rglob("*")
    )


def _not_found(folder: Path, what: str) -> str:
    return (
        f"{folder}: found no {what}images and masks, which semantic segmentation needs. Expected "
        "images/ with masks/ or annotations/, each whole or split into train/ and val/"
    )


def _files_by_name(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in files_under(folder, IMAGE_SUFFIXES):
        other = files.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)
        if other != path:
            raise UserError(f"{path}: has the name of {other.name}, so pairing is ambiguous")
    return files
