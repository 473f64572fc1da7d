"""DOTA's format: a text file for each image, with the four corners and the class of each object."""

import re
from pathlib import Path

from cmt_dense.data.files import read_lines
from cmt_dense.data.formats.base import Format, PerImage, image_of, text_files
from cmt_dense.data.labels.collector import Collector
from cmt_dense.data.labels.objects import number
from cmt_dense.data.tree import Tree

_HEADER = r"(?:imagesource|gsd):"
is_dota = text_files(re.compile(rf"{_HEADER}|(?:[-+\d.eE]+[ \t]+){{8}}[^-+.\d\s]"))


def _add(collector: Collector, file: Path, tree: Tree) -> None:
    collector.add_image(image_of(file, tree))
    for row, line in enumerate(read_lines(file), 1):
        if not line or re.match(_HEADER, line):
            continue
        with collector.reading_object(f"{file}: line {row}"):
            words = line.split()
            if len(words) < 9:
                raise ValueError(f"has {len(words)} values, where DOTA has eight and a class")
            corners = [number(word, "value") for word in words[:8]]
            difficulty = int(words.pop()) if len(words) > 9 and words[-1].isdecimal() else 0
            collector.add(" ".join(words[8:]), mask=[corners], is_crowd=difficulty > 0)


_FILES = PerImage(".txt", is_dota, _add)
FORMAT = Format("DOTA", "dota", _FILES.find, _FILES.read)
