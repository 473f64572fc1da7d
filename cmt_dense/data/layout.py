"""Finds a split's annotation file and images in a COCO-format folder."""

from dataclasses import dataclass
from pathlib import Path

from cmt_dense.errors import UserError

# (annotation file, image folder), in order of preference.
_LAYOUTS = [
    ("annotations/instances_{split}2017.json", "{split}2017"),
    ("annotations/instances_{split}.json", "{split}"),
    ("annotations/{split}.json", "{split}"),
]


@dataclass(frozen=True)
class Split:
    annotations: Path
    images: Path


def find_split(folder: Path, split: str) -> Split:
    """`split` is "train" or "val". The paths are absolute, so a run can be used from anywhere."""
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder. --data takes a COCO-format folder")
    root = folder.resolve()
    layouts = [[name.format(split=split) for name in layout] for layout in _LAYOUTS]
    for annotations, images in layouts:
        if (root / annotations).is_file():
            for candidate in (root / images, root / "images" / images):
                if candidate.is_dir():
                    return Split(root / annotations, candidate)
            raise UserError(f"{folder}: has {annotations}, but no {images}/ with its images")
    expected = "; ".join(f"{annotations} with {images}/" for annotations, images in layouts)
    raise UserError(f"{folder}: found no {split} split. Expected one of: {expected}")
