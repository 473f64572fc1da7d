import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cmt_dense.evaluation.coco_metric import CocoMetric
from cmt_dense.evaluation.objects import ObjectScorer
from cmt_dense.structures import Detections, Sample
from tests.helpers import SHARED_DATA, edited_copy, needs_real_data, read_coco


def score(ann_file, rows, classes=None, kind="bbox", **options):
    return feed(CocoMetric(str(ann_file), kind, **options), rows, classes)


def as_rle(mask, image):
    if isinstance(mask, list) and mask:
        return rle.merge(rle.frPyObjects(mask, image["height"], image["width"]))
    is_plain = mask and isinstance(mask["counts"], list)
    return rle.frPyObjects(mask, *mask["size"]) if is_plain else mask


def feed(metric, rows, classes=None):
    """Feeds COCO result rows, or annotations, to the metric as a detector's predictions."""
    names = {number: name for name, number in metric.truth.category_ids.items()}
    classes = classes or list(names.values())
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
            "masks": [as_rle(row.get("segmentation"), image) for row in found],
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


def test_a_box_past_the_edge_is_clipped_in_the_ground_truth(shapes):
    def overshoot(document):
        outside = dict(image_id=1, category_id=1, bbox=[70, 0, 9, 9])
        document["annotations"] = [outside, outside | dict(bbox=[50, -20, 40, 30])]

    path = edited_copy(shapes, "copy", overshoot) / "annotations/val.json"
    visible = dict(image_id=1, category_id=1, bbox=[50, 0, 14, 10])
    assert score(path, [visible])["coco/bbox_mAP"] == pytest.approx(1)


def test_max_objects_lets_a_crowd_score_in_full(shapes):
    crowd = [
        dict(image_id=1, category_id=1, bbox=[n % 15 * 4, n // 15 * 6, 3, 5]) for n in range(150)
    ]
    data = edited_copy(shapes, "copy", lambda document: document.update(annotations=crowd))
    path = data / "annotations/val.json"
    assert score(path, crowd, max_objects=100)["coco/bbox_AR@100"] == pytest.approx(100 / 150)
    raised = score(path, crowd)
    assert raised["coco/bbox_mAP"] == raised["coco/bbox_AR@300"] == pytest.approx(1)


@pytest.mark.parametrize("seed", range(5))
def test_the_scorer_gives_what_pycocotools_gives(seed, capsys):
    random = np.random.default_rng(seed)

    def rows(count):
        boxes = np.hstack(
            [random.integers(0, 4, (count, 2)) * 8, random.choice([24, 32, 40, 100], (count, 2))]
        )
        places = random.integers(1, 3, (count, 2)).tolist()
        return [
            dict(image_id=i, category_id=c, bbox=b)
            for (i, c), b in zip(places, boxes.tolist(), strict=True)
        ]

    truth = COCO()
    objects = [
        row | dict(id=n, area=row["bbox"][2] * row["bbox"][3], iscrowd=int(n % 9 == 0))
        for n, row in enumerate(rows(40), 1)
    ]
    ids = [dict(id=1), dict(id=2)]
    truth.dataset = dict(info={}, images=ids, categories=ids, annotations=objects)
    truth.createIndex()
    found = truth.loadRes([row | dict(score=random.integers(1, 20) / 20) for row in rows(500)])
    theirs = COCOeval(truth, found, "bbox")
    theirs.evaluate()
    theirs.accumulate()
    theirs.summarize()
    printed = capsys.readouterr().out.splitlines()[-12:]

    ours = ObjectScorer(["a", "b"], max_objects=100)
    for image in (1, 2):
        labelled, made = (
            [row | dict(category_id=row["category_id"] - 1) for row in side.imgToAnns[image]]
            for side in (truth, found)
        )
        detections = Detections.of_records(made, (200, 200), ours.classes, with_masks=False)
        scores = np.array([row["score"] for row in made])
        ours.add(Sample(Path(), (200, 200), labelled.copy), replace(detections, scores=scores))
    assert theirs.eval["recall"].max() > 0.5
    for area in range(4):
        expected = theirs.eval["precision"][..., area, -1].transpose(2, 0, 1)
        assert np.nan_to_num(ours.curves("bbox", area), nan=-1) == pytest.approx(
            expected, abs=1e-12
        )
    figures = ours.coco_figures("bbox")
    assert [each.value for each in figures] == pytest.approx(theirs.stats, abs=1e-12)
    assert [each.line[:-1] for each in figures] == [
        line[:-1] for line in printed
    ]  # a tie may round
