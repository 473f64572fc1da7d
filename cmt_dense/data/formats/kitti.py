"""KITTI's object format: a text file for each image, with 15 values to an object."""

import re
from pathlib import Path

from cmt_dense.data.cache import once
from cmt_dense.data.files import files_under, read_lines
from cmt_dense.data.formats.base import Format, PerImage, image_of
from cmt_dense.data.labels.collector import Collector, box_around
from cmt_dense.data.labels.objects import number
from cmt_dense.data.names import folded
from cmt_dense.data.tree import Tree
from cmt_dense.files import head

_VALUES = 14  # after the class name. A prediction has one more, its score
_LINE = re.compile(rf"[^\d\s#][^\n]*?(?:[ \t]+[-+\d.eE]+){{{_VALUES},{_VALUES + 1}}}\s*?(?:\n|$)")
_PROBED = 20


def is_kitti(tree: Tree, file: Path) -> bool:
    """Whether a file holds KITTI labels. Judges its whole folder, as one file may be faulty.

    An empty file counts if its folder is KITTI's and an image has its name.
    """

    def holds_kitti() -> bool:
        starts = filter(None, map(head, files_under(file.parent, {".txt"})[: 50 * _PROBED]))
        fits = [bool(_LINE.match(start)) for start, _ in zip(starts, range(_PROBED), strict=False)]
        return 2 * sum(fits) >= len(fits) > 0

    if not once((is_kitti, file.parent), holds_kitti):
        return False
    return folded(file.stem) in tree.images or bool(_LINE.match(head(file)))


def _add(collector: Collector, file: Path, tree: Tree) -> None:
    collector.add_image(image_of(file, tree))
    for row, line in enumerate(read_lines(file), 1):
        with collector.reading_object(f"{file}: line {row}"):
            if not (words := line.split()):
                continue
            # Some tools leave the spaces in a class's name.
            first = next((n for n in range(1, len(words)) if re.match(r"[-+.\d]", words[n])), 0)
            if len(words) - first not in (_VALUES, _VALUES + 1):
                raise ValueError(f"has {len(words)} values, where KITTI has {_VALUES + 1}")
            box = box_around([number(word, "value") for word in words[first + 3 : first + 7]])
            if (name := " ".join(words[:first])).lower() == "dontcare":
                collector.ignore(box)
            else:
                collector.add(name, box=box)


_FILES = PerImage(".txt", is_kitti, _add)
FORMAT = Format("KITTI", "kitti", _FILES.find, _FILES.read, has_masks=False)
