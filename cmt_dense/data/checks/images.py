"""Checks a data set's images: that they can be read, are of their labels' size, and are new."""

from collections.abc import Mapping
from pathlib import Path

from cmt_dense.data.checks.leaks import leaks
from cmt_dense.data.checks.scans import Scan, scan_images
from cmt_dense.data.media.header import Size
from cmt_dense.data.problems import Problem

Sizes = dict[Path, Size]  # each image, with the size that it was labelled at


def check_images(sizes: Mapping[str, Sizes]) -> list[Problem]:
    scans, problems = scan_images(file for files in sizes.values() for file in files)
    for name, files in sizes.items():
        problems += _size_problems(files, scans)
        if name != "train" and "train" in sizes:
            problems += leaks(list(sizes["train"]), list(files), scans)
    return problems


def _size_problems(labelled: Mapping[Path, Size], scans: Mapping[Path, Scan]) -> list[Problem]:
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
