"""The label formats, one to a file. Where two label the same images, the earlier one is read."""

from cmt_dense.data.formats import (
    class_folders,
    coco,
    csv_boxes,
    cvat,
    dota,
    kitti,
    label_studio,
    labelme,
    mask_folders,
    voc,
    yolo,
)
from cmt_dense.data.formats.base import Format, Listing
from cmt_dense.data.formats.rasterize import as_masks
from cmt_dense.data.labels.objects import CocoFile

OBJECT_FORMATS: list[Format[CocoFile]] = [
    coco.FORMAT,
    *yolo.FORMATS,
    voc.FORMAT,
    labelme.FORMAT,
    cvat.FORMAT,
    label_studio.FORMAT,
    kitti.FORMAT,
    dota.FORMAT,
    csv_boxes.FORMAT,
]
MASK_FORMATS: list[Format[Listing[mask_folders.Pair]]] = [
    mask_folders.FORMAT,
    *(as_masks(each) for each in OBJECT_FORMATS if each.has_masks),
]
CLASS_FORMATS: list[Format[Listing[class_folders.Example]]] = [class_folders.FORMAT]
