import json
from collections import defaultdict

import pytest
import torch

from cmt_dense.data.coco_file import read_coco
from cmt_dense.engine.coco_metric import CocoMetric
from tests.helpers import SHARED_DATA, edited_copy, needs_real_data


def score(ann_file, rows, classes=None, kind="bbox", **options):
    """Feeds COCO result rows to the metric, as a detector's predictions."""
    names = {c["id"]: c["name"] for c in json.loads(ann_file.read_bytes())["categories"]}
    classes = classes or list(names.values())
    metric = CocoMetric(str(ann_file), kind, **options)
    metric.dataset_meta = {"classes": classes}
    by_image = defaultdict(list)
    for row in rows:
        by_image[row["image_id"]].append(row)
    for image in metric.truth.images:
        found = by_image[image["id"]]
        boxes = [row.get("bbox", [0] * 4) for row in found]
        boxes = torch.tensor(boxes, dtype=torch.float64).view(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        predictions = {
            "bboxes": boxes,
            "scores": torch.tensor([row.get("score", 1.0) for row in found]),
            "labels": torch.tensor([classes.index(names[row["category_id"]]) for row in found]),
            "masks": [row.get("segmentation") for row in found],
        }
        metric.process(None, [{"img_id": image["id"], "pred_instances": predictions}])
    return metric.evaluate(len(metric.truth.images))


@needs_real_data
@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_reproduces_pycocotools_on_cocoapis_example(kind):
    folder = SHARED_DATA / "coco_eval"
    rows = json.loads((folder / f"instances_val2014_fake{kind}100_results.json").read_text())
    figures = score(folder / "instances_val2014_100.json", rows, kind=kind)
    expected = json.loads((folder / "expected.json").read_text())[kind]
    assert list(figures.values())[:12] == pytest.approx(expected, abs=1e-12)
    per_class = [value for name, value in figures.items() if "_AP/" in name]
    assert sum(per_class) / len(per_class) == pytest.approx(expected[0])


def test_each_class_gets_its_own_ap_whatever_the_ids(shapes):
    def scramble(document):
        ids = {1: 50, 2: 0, 3: 7}
        for category in document["categories"]:
            category["id"] = ids[category["id"]]
        for annotation in document["annotations"]:
            annotation.update(id=0, category_id=ids[annotation["category_id"]])
            del annotation["area"], annotation["iscrowd"]

    path = edited_copy(shapes, "copy", scramble) / "annotations/train.json"
    all_but_stars = [a for a in read_coco(path).annotations if a["category_id"] != 0]
    figures = score(path, all_but_stars, classes=["triangle", "circle", "star"])
    per_class = [figures[f"coco/bbox_AP/{name}"] for name in ("circle", "star", "triangle")]
    assert per_class == pytest.approx([1, 0, 1])
    assert figures["coco/bbox_mAP"] == pytest.approx(2 / 3)
    assert figures["coco/bbox_AR@1"] < figures["coco/bbox_AR@10"]


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_no_detections_score_zero(shapes, kind):
    assert score(shapes / "annotations/val.json", [], kind=kind)[f"coco/{kind}_mAP"] == 0


def test_format_only_writes_coco_results(shapes, tmp_path):
    row = {"image_id": 2, "category_id": 3, "score": 0.5, "bbox": [1, 2, 3, 4]}
    options = dict(format_only=True, outfile_prefix="out/results")
    assert score(shapes / "annotations/val.json", [row], **options) == {}
    assert json.loads((tmp_path / "out/results.bbox.json").read_text()) == [row]
