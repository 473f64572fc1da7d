"""The label formats, one to a file, by what they hold. A folder is read as the first that fits."""

from cmt_dense.data.formats import class_folders, coco, mask_folders, voc, yolo
from cmt_dense.data.formats.base import Format, Listing
from cmt_dense.data.labels.objects import CocoFile

OBJECT_FORMATS: list[Format[CocoFile]] = [coco.FORMAT, yolo.FORMAT, voc.FORMAT]
MASK_FORMATS: list[Format[Listing[mask_folders.Pair]]] = [mask_folders.FORMAT]
CLASS_FORMATS: list[Format[Listing[class_folders.Example]]] = [class_folders.FORMAT]
