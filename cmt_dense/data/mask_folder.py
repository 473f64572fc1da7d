"""Finds and reads a split's images and masks."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from cmt_dense.errors import UserError

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "validation", "valid"),
    "test": ("test", "testing"),
}
_IMAGE_FOLDERS = ("images", "img_dir", "leftImg8bit")
_MASK_FOLDERS = ("annotations", "masks", "ann_dir", "labels", "gtFine")
_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
# What a mask's name may add to its image's, in order of preference.
_MASK_ENDINGS = ("", "_mask", "_gtFine_labelIds", "_gtFine_labelTrainIds")
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations


class Pair(NamedTuple):
    image: Path
    mask: Path


def find_pairs(folder: Path, split: str) -> list[Pair]:
    """Every image of "train", "val" or "test", with the mask of the same name."""
    image_folder, mask_folder = _find_folders(folder, split)
    images, masks = _files_by_name(image_folder), _files_by_name(mask_folder)
    if not images:
        raise UserError(f"{image_folder}: holds no images")
    pairs, alone = [], []
    for name, image in images.items():
        names = (name.removesuffix("_leftImg8bit") + ending for ending in _MASK_ENDINGS)
        if mask := next((masks[name] for name in names if name in masks), None):
            pairs.append(Pair(image, mask))
        else:
            alone.append(image)
    if alone:
        others = f", and nor have {len(alone) - 1} more images" if len(alone) > 1 else ""
        raise UserError(f"{alone[0]}: has no mask of the same name in {mask_folder}{others}")
    return pairs


def read_mask(path: Path) -> np.ndarray:
    """A label per pixel: a grey level of up to 16 bits, or an index into the file's palette."""
    try:
        with Image.open(path) as file:
            kind, mode, labels = file.format, file.mode, np.array(file)
    except OSError as error:
        raise UserError(f"{path}: not a readable mask ({error})") from error
    if kind == "JPEG":
        raise UserError(
            f"{path}: a JPEG, whose compression invents labels; this one holds "
            f"{len(np.unique(labels))} values. Export the masks again, as PNG"
        )
    if labels.ndim == 3:
        if mode.startswith("RGB") and (labels[..., :3] != labels[..., :1]).any():
            raise UserError(f"{path}: holds colours. Save masks as grey labels or with a palette")
        labels = labels[..., 0]
    if labels.dtype == bool:
        return labels.astype(np.uint8)
    if labels.dtype.kind == "f" or labels.min() < 0 or labels.max() >= 2**16:
        raise UserError(f"{path}: labels must be integers from 0 to {2**16 - 1}")
    return labels


def survey(pairs: list[Pair]) -> dict[int, Path]:
    """Checks every pair, and returns each label found, with the first mask that holds it."""
    found: dict[int, Path] = {}
    pool = ThreadPoolExecutor()
    try:
        for pair, values in zip(pairs, pool.map(_values_in, pairs), strict=True):
            found = dict.fromkeys(values, pair.mask) | found
    finally:
        pool.shutdown(cancel_futures=True)
    return found


def _values_in(pair: Pair) -> list[int]:
    labels = read_mask(pair.mask)
    try:
        with Image.open(pair.image) as image:
            # OpenCV turns an image upright as it loads it. Asking a PNG would decode it all.
            exif = image.getexif() if "exif" in image.info else {}
            turned = exif.get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            width, height = image.size[::-1] if turned else image.size
    except OSError as error:
        raise UserError(f"{pair.image}: not a readable image ({error})") from error
    if labels.shape != (height, width):
        raise UserError(
            f"{pair.mask}: is {labels.shape[1]} wide and {labels.shape[0]} high, but "
            f"{pair.image.name} is {width} wide and {height} high"
            + (" once its EXIF rotation is applied" if turned else "")
        )
    return np.flatnonzero(np.bincount(labels.ravel())).tolist()


def _find_folders(folder: Path, split: str) -> tuple[Path, Path]:
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder. --data takes a folder of images and masks")
    for name, images, masks in product(_SPLIT_NAMES[split], _IMAGE_FOLDERS, _MASK_FOLDERS):
        for found in (
            (folder / images / name, folder / masks / name),
            (folder / name / images, folder / name / masks),
        ):
            if all(path.is_dir() for path in found):
                return found
    raise UserError(
        f"{folder}: found no {split} split of images and masks, which semantic segmentation needs. "
        f"Expected images/{split}/ with annotations/{split}/ or masks/{split}/, or "
        f"{split}/images/ with {split}/masks/"
    )


def _files_by_name(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        hidden = any(part.startswith(".") for part in relative.parts)
        if path.suffix.lower() in _SUFFIXES and not hidden:
            other = files.setdefault(relative.with_suffix("").as_posix(), path)
            if other != path:
                raise UserError(f"{path}: has the name of {other.name}, so pairing is ambiguous")
    return files
