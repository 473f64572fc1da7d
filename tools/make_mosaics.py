"""Tiles the images of a COCO folder into wide mosaics, to compare `train --tile` with training on
the images themselves. Usage: make_mosaics.py SOURCE TARGET
"""

import json
import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from cmt_dense.data.discovery import OBJECTS
from cmt_dense.data.split import ObjectSplit
from cmt_dense.media.images import read_image

CELL = (320, 240)  # the size at which the small recipes see an image
COLUMNS = 13
ROWS = 8


def write_split(name: str, split: ObjectSplit, target: Path) -> None:
    coco = split.read()
    images = []
    annotations = list[dict[str, Any]]()
    scenes = list(zip(coco.images, split.files(), strict=True))
    (target / name).mkdir(parents=True)
    for number, start in enumerate(range(0, len(scenes), COLUMNS * ROWS), 1):
        chosen = scenes[start : start + COLUMNS * ROWS]
        width, height = COLUMNS * CELL[0], -(-len(chosen) // COLUMNS) * CELL[1]
        mosaic = np.zeros((height, width, 3), np.uint8)
        for place, (image, file) in enumerate(chosen):
            x, y = place % COLUMNS * CELL[0], place // COLUMNS * CELL[1]
            mosaic[y : y + CELL[1], x : x + CELL[0]] = cv2.resize(read_image(file), CELL)
            scale = [CELL[0] / image["width"], CELL[1] / image["height"]] * 2
            for each in (each for each in coco.annotations if each["image_id"] == image["id"]):
                box = (np.multiply(each["bbox"], scale) + np.array([x, y, 0, 0])).tolist()
                annotations.append(
                    {"image_id": number, "category_id": each["category_id"], "bbox": box}
                )
        cv2.imwrite(str(target / name / f"{number}.png"), mosaic[..., ::-1])
        images.append(
            {"id": number, "file_name": f"{number}.png", "width": width, "height": height}
        )
    categories = [{"id": key, "name": label} for label, key in coco.category_ids.items()]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (target / f"{name}.json").write_text(json.dumps(document))


if __name__ == "__main__":
    for split_name, found in OBJECTS.find(Path(sys.argv[1])).items():
        write_split(split_name, found, Path(sys.argv[2]))
