"""Decodes every image of a data set: finds the unreadable ones, and copies between splits."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial import KDTree

from cmt_dense.data.images import Header, Size, header_of, opened, read_image
from cmt_dense.data.problems import Problem
from cmt_dense.data.threads import each
from cmt_dense.errors import UserError

LEAK = "Images that are also in train, and so flatter the score"

_THUMBNAIL = 16
# In grey levels, at any cell of the thumbnail. Saving again or resizing moves a cell by less.
_ALIKE = 6
_FLAT = 4 * _ALIKE
_LARGE_PIXELS = 2**25
_one_large_image = Lock()


class Scan(NamedTuple):
    header: Header
    thumbnail: np.ndarray


def scan_images(files: Iterable[Path]) -> tuple[dict[Path, Scan], list[Problem]]:
    scans, problems = {}, []
    for file, scan in each(_scan, list(dict.fromkeys(files)), "Checking images"):
        if isinstance(scan, UserError):
            problems.append(Problem("Unreadable images", str(scan), fatal=True))
        else:
            scans[file] = scan
    return scans, problems


def size_problems(labelled: Mapping[Path, Size], scans: Mapping[Path, Scan]) -> list[Problem]:
    """Compares each image with the size that its labels were drawn at."""
    problems = []
    for file in filter(scans.__contains__, labelled):
        header, size = scans[file].header, labelled[file]
        if size not in (header.stored, header.displayed):
            message = "{}: is {} by {}, but its labels say {} by {}"
            message = message.format(file, *header.displayed, *size)
            problems.append(Problem("Images of another size than labelled", message, fatal=True))
        elif header.was_labelled_as_stored(size):
            kind = "Photos with an EXIF rotation, read as stored, since their labels' size says so"
            problems.append(Problem(kind, str(file)))
        elif header.orientation is not None:
            problems.append(Problem("Photos with an EXIF rotation, read as displayed", str(file)))
    return problems


def leaks(
    train: Sequence[Path], others: Sequence[Path], scans: Mapping[Path, Scan]
) -> list[Problem]:
    """Those of `others` that look like a training image, even after resizing or saving again."""
    train, others = ([file for file in files if file in scans] for files in (train, others))
    if not train or not others:
        return []
    known, asked = (np.stack([scans[f].thumbnail for f in files]) for files in (train, others))
    # A tree over the coarse cells is small, and finds all that the fine ones would.
    tree = KDTree(_coarse(known))
    same, problems = set(train), []
    for file, thumbnail, point in zip(others, asked, _coarse(asked), strict=True):
        if file in same:
            problems.append(Problem(LEAK, f"{file}: is listed in both splits"))
            continue
        _, near = tree.query(point, k=[1, 2, 3, 4], p=np.inf, distance_upper_bound=_ALIKE + 1)
        for index in near[near < len(train)]:
            gap = cv2.absdiff(known[index], thumbnail).max()
            # Nearly flat images all look alike.
            if gap <= (_ALIKE if np.ptp(thumbnail) > _FLAT else 0):
                problems.append(Problem(LEAK, f"{file}: looks the same as {train[index]}"))
                break
    return problems


def _coarse(thumbnails: np.ndarray) -> np.ndarray:
    side = _THUMBNAIL // 4
    return thumbnails.reshape(-1, 4, side, 4, side).mean(axis=(2, 4)).reshape(-1, 16)


def _scan(path: Path) -> Scan:
    with opened(path) as file:
        header = header_of(file)
        with _one_large_image if file.width * file.height > _LARGE_PIXELS else nullcontext():
            if file.format == "JPEG":
                file.draft("L", (4 * _THUMBNAIL, 4 * _THUMBNAIL))  # reads it all, but decodes less
                grey = np.asarray(file.convert("L"))
            else:
                grey = cv2.cvtColor(read_image(path, header.stored), cv2.COLOR_RGB2GRAY)
            size = (_THUMBNAIL, _THUMBNAIL)
            return Scan(header, cv2.resize(grey, size, interpolation=cv2.INTER_AREA))
