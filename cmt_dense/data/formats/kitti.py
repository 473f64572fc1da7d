"""KITTI's object format: a text file for each image, with 15 values to an object."""

import re
from pathlib import Path

from cmt_dense.data.files import read_lines
from cmt_dense.data.formats.base import Format, PerImage, image_of, text_files
from cmt_dense.data.labels.collector import Collector, box_around
from cmt_dense.data.labels.objects import number
from cmt_dense.data.tree import Tree

_VALUES = 14  # after the class name. A prediction has one more, its score
_LINE = re.compile(rf"[^\d\s#][^\n]*?(?:[ \t]+[-+\d.eE]+){{{_VALUES},{_VALUES + 1}}}\s*?(?:\n|$)")
is_kitti = text_files(_LINE)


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
                has_3d = any(float(word) > 0 for word in words[first + 7 : first + 10])
                collector.add(name, box=box, extras={"3D box": has_3d})


_FILES = PerImage(".txt", is_kitti, _add)
FORMAT = Format("KITTI", "kitti", _FILES.find, _FILES.read, has_masks=False)
