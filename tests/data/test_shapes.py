import numpy as np
import pytest
from PIL import Image

from tests.helpers import read_coco


def test_boxes_fit_the_drawn_shapes(shapes):
    coco = read_coco(shapes / "annotations/val.json", masks=True)
    for image in coco.images:
        bright = np.asarray(Image.open(shapes / "val" / image["file_name"])).min(axis=2) >= 120
        objects = [a for a in coco.annotations if a["image_id"] == image["id"]]
        rows, columns = bright.nonzero()
        boxes = np.array([annotation["bbox"] for annotation in objects])
        extent = [*boxes[:, :2].min(axis=0), *(boxes[:, :2] + boxes[:, 2:]).max(axis=0)]
        drawn = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert drawn == pytest.approx(extent, abs=1.5)


def test_the_splits_share_no_image(shapes):
    train, val = ({p.read_bytes() for p in (shapes / s).iterdir()} for s in ("train", "val"))
    assert len(train | val) == 8 + 3
