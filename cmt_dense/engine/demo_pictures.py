"""Draws what the demo's models make of the first validation images."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.mask import decode

from cmt_dense.data.coco_file import read_coco
from cmt_dense.data.layout import find_split
from cmt_dense.data.mask_folder import find_pairs, read_mask
from cmt_dense.viz.boxes import Box, contact_sheet, draw_boxes
from cmt_dense.viz.masks import draw_masks

Pictures = Iterator[tuple[str, Image.Image]]

_ZOOM = 3
_SCORE_THRESHOLD = 0.5


def object_pictures(data: Path, box_results: Path, mask_results: Path | None = None) -> Pictures:
    """From files of COCO results."""
    split = find_split(data, "val")
    coco = read_coco(split.annotations)
    names = {number: name for name, number in coco.category_ids.items()}
    box_rows, mask_rows = _sure_rows(box_results), _sure_rows(mask_results) if mask_results else []
    for image in coco.images:
        masks = [
            (decode(row["segmentation"]), row["category_id"])
            for row in mask_rows
            if row["image_id"] == image["id"]
        ]
        boxes = [
            Box(
                [_ZOOM * value for value in row["bbox"]],
                row["category_id"],
                f"{names[row['category_id']]} {row['score']:.2f}",
            )
            for row in box_rows
            if row["image_id"] == image["id"]
        ]
        with Image.open(split.images / image["file_name"]) as original:
            yield image["file_name"], draw_boxes(draw_masks(original, masks, 0.8, _ZOOM), boxes)


def label_pictures(data: Path, predictions: Path) -> Pictures:
    """Each image beside its predicted labels, from a folder of PNGs. The background is black."""
    for pair in find_pairs(data, "val"):
        labels = read_mask(predictions / pair.mask.name)
        masks = [(labels == label, int(label)) for label in np.unique(labels) if label]
        with Image.open(pair.image) as original:
            sides = [
                draw_masks(original, [], zoom=_ZOOM),
                draw_masks(Image.new("RGB", original.size), masks, 1, _ZOOM),
            ]
        yield pair.image.name, contact_sheet(sides, columns=2)


def _sure_rows(results: Path) -> list[dict]:
    rows = [row for row in json.loads(results.read_bytes()) if row["score"] >= _SCORE_THRESHOLD]
    return sorted(rows, key=lambda row: row["score"])  # so that the surest is drawn on top
