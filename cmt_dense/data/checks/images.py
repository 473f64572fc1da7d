"""Decodes every image of a data set: finds the unreadable ones, and copies between splits."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial import KDTree

from cmt_dense.data.media.images import Header, Size, header_of, opened, read_image
from cmt_dense.data.once import once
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
Sizes = dict[Path, Size]  # each image, with the size that it was labelled at


class Scan(NamedTuple):
    header: Header
    thumbnail: np.ndarray


def scan_images(files: Iterable[Path]) -> tuple[dict[Path, Scan], list[Problem]]:
    files = list(dict.fromkeys(files))
    done: dict[Path, Scan | UserError] = once(Scan, dict)
    done.update(each(_scan, [file for file in files if file not in done], "Checking images"))
    scans, problems = {}, []
    for file in files:
        if isinstance(scan := done[file], UserError):
            problems.append(Problem("Unreadable images", str(scan), fatal=True))
        else:
            scans[file] = scan
    return scans, problems


def thumbnails_of(files: Iterable[Path]) -> tuple[list[Path], np.ndarray]:
    """Those that can be read, and a thumbnail of each."""
    scans = scan_images(files)[0]
    stacked = np.array([scan.thumbnail for scan in scans.values()], np.uint8)
    return list(scans), stacked.reshape(-1, _THUMBNAIL, _THUMBNAIL)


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
    same, alike, problems = set(train), look_alikes(known, asked), []
    for row, file in enumerate(others):
        if file in same:
            problems.append(Problem(LEAK, f"{file}: is listed in both splits"))
        elif row in alike:
            problems.append(Problem(LEAK, f"{file}: looks the same as {train[alike[row]]}"))
    return problems


def look_alikes(known: np.ndarray, asked: np.ndarray) -> dict[int, int]:
    """For each thumbnail of `asked` that looks like one of `known`, the rows of the two."""
    # A tree over the coarse cells is small, and finds all that the fine ones would.
    tree, found = KDTree(_coarse(known)), {}
    for row, (thumbnail, point) in enumerate(zip(asked, _coarse(asked), strict=True)):
        _, near = tree.query(point, k=[1, 2, 3, 4], p=np.inf, distance_upper_bound=_ALIKE + 1)
        for index in near[near < len(known)]:
            gap = cv2.absdiff(known[index], thumbnail).max()
            # Nearly flat images all look alike.
            if gap <= (_ALIKE if np.ptp(thumbnail) > _FLAT else 0):
                found[row] = int(index)
                break
    return found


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


def check_images(sizes: Mapping[str, Sizes]) -> list[Problem]:
    scans, problems = scan_images(file for files in sizes.values() for file in files)
    for name, files in sizes.items():
        problems += size_problems(files, scans)
        if name != "train" and "train" in sizes:
            problems += leaks(list(sizes["train"]), list(files), scans)
    return problems
