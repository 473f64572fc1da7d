"""YOLO's and Darknet's format: a text file of boxes or polygons for each image."""

from functools import partial

from cmt_dense.data.formats.base import Format
from cmt_dense.data.formats.yolo.finding import find
from cmt_dense.data.formats.yolo.reading import read

FORMAT = Format("YOLO", "yolo", find, read)
# The last two are for lines that could be either.
FORMATS = [
    FORMAT,
    Format("YOLO pose", "yolo-pose", find, partial(read, long_lines="pose"), only_on_request=True),
    Format(
        "YOLO polygons",
        "yolo-polygons",
        find,
        partial(read, long_lines="segment"),
        only_on_request=True,
    ),
]
