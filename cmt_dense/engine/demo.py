"""The demo: the small RetinaNet recipe on generated shapes, and pictures of what it finds."""

import json
from itertools import count
from pathlib import Path
from typing import Any

from PIL import Image

from cmt_dense.data.coco_file import read_coco
from cmt_dense.data.layout import Split, find_split
from cmt_dense.data.shapes import write_shapes
from cmt_dense.engine.training import TrainOptions, train
from cmt_dense.errors import UserError
from cmt_dense.viz.boxes import Box, contact_sheet, draw_boxes

SHEET_FILE = "detections.png"
_SIDE = 96
_SHOWN = 12
_SCORE_THRESHOLD = 0.5


def run_demo(folder: Path | None = None) -> tuple[Path, dict[str, Any]]:
    """Returns the work directory and the figures on images that training never saw."""
    folder = folder or _unused_folder()
    data = folder / "data"
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder}: not an empty folder. Pass another --work-dir")
    write_shapes(data, train=1200, val=100, side=_SIDE)
    options = TrainOptions(
        work_dir=folder,
        data=data,
        epochs=4,
        batch_size=8,
        image_size=(_SIDE, _SIDE),
        seed=0,
        cfg_options={"val_evaluator.outfile_prefix": str(folder.resolve() / "val")},
    )
    _, metrics = train("retinanet_cmt_ti_small", options)
    _draw_detections(find_split(data, "val"), folder / "val.bbox.json", folder)
    return folder, metrics


def _unused_folder() -> Path:
    names = (f"demo_{number}" if number > 1 else "demo" for number in count(1))
    return next(path for name in names if not (path := Path("work_dirs", name)).exists())


def _draw_detections(split: Split, results: Path, folder: Path) -> None:
    coco = read_coco(split.annotations)
    names = {number: name for name, number in coco.category_ids.items()}
    rows = [row for row in json.loads(results.read_bytes()) if row["score"] >= _SCORE_THRESHOLD]
    rows.sort(key=lambda row: row["score"])  # so that the surest caption is drawn on top
    (folder / "pictures").mkdir()
    pictures = []
    for image in coco.images[:_SHOWN]:
        boxes = [
            Box(row["bbox"], row["category_id"], f"{names[row['category_id']]} {row['score']:.2f}")
            for row in rows
            if row["image_id"] == image["id"]
        ]
        with Image.open(split.images / image["file_name"]) as original:
            pictures.append(draw_boxes(original, boxes, zoom=3))
        pictures[-1].save(folder / "pictures" / image["file_name"])
    contact_sheet(pictures, columns=4).save(folder / SHEET_FILE)
