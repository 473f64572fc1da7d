"""A detector's part of the report: each class's figures and curve, and the worst images."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cmt_dense.data.labels.objects import CocoFile, Record
from cmt_dense.evaluation import mistakes
from cmt_dense.evaluation.coco_metric import CocoMetric, Findings
from cmt_dense.evaluation.matching import Tally
from cmt_dense.evaluation.mistakes import Verdict
from cmt_dense.evaluation.scorer import add_matrix
from cmt_dense.media.header import Size
from cmt_dense.media.images import read_image
from cmt_dense.media.pixels import PixelRule
from cmt_dense.structures import Detections, Patch
from cmt_dense.viz.drawing import side_by_side
from cmt_dense.viz.pages import Case, Curve, Curves, Page, Table

_WORST = 12
_SIDE = 548
_NOUNS = {"bbox": "Boxes", "segm": "Masks"}
_AT_50, _AT_75 = 0, 5  # among COCO's IoU thresholds

_REMEDIES = {
    "class": "Label more of the confused classes",
    "place": "Train for longer, or at a larger --image-size",
    "both": "Train for longer",
    "duplicate": "Lower the IoU threshold of NMS",
    "background": "Look for missing labels with review",
    mistakes.MISSED: "Label more images, or raise --image-size",
}


class ObjectEvidence:
    def __init__(self, metric: CocoMetric, threshold: float | None, rule: PixelRule) -> None:
        self.metric, self.threshold, self.pixels = metric, threshold, rule
        self.findings: dict[str, Findings] = {}
        metric.findings = self.findings

    def describe(self, page: Page) -> None:
        findings, threshold = self.findings, self.threshold
        if not findings:
            return
        origin = "which had the best F1 on validation"
        if threshold is None:
            threshold = next(iter(findings.values())).matches.best_threshold()[0]
            origin = "which has the best F1 on these images"
        rule = f"at an IoU of 0.5, from a score of {threshold:.2f}, {origin}"
        for kind, found in findings.items():
            _add_classes(page, _NOUNS[kind], found, threshold, rule)
        kind = "segm" if "segm" in findings else "bbox"
        add_advice(page, self.metric.truth, findings[kind], threshold, kind == "segm")
        page.cases = _worst(self.metric, findings[kind], threshold, kind == "segm", self.pixels)
        page.cases_note = f"By missed and false {_NOUNS[kind].lower()}, {rule}."
        page.cases_note += (
            " A false one may be an object that lacks its label."
            if page.cases
            else " None has any."
        )


def compare_objects(
    image: np.ndarray, truth: Detections, found: Detections, side: int
) -> Image.Image:
    return side_by_side({"labels": truth.draw(image, side), "predictions": found.draw(image, side)})


def _add_classes(page: Page, noun: str, found: Findings, threshold: float, rule: str) -> None:
    tallies = found.matches.by_category(threshold)
    rows, bars, curves = [], [], []
    for number, name in found.names.items():
        tally, precision = tallies.get(number, Tally(0, 0, 0)), found.precision[number]
        aps = [precision.mean(), precision[_AT_50].mean(), precision[_AT_75].mean()]
        recall = tally.found / tally.objects if tally.objects else None
        exact = tally.found / (tally.found + tally.false) if tally.found + tally.false else None
        figures = [ap if tally.objects else None for ap in aps] + [exact, recall]
        cells = ["–" if value is None else f"{value:.3f}" for value in figures]
        rows.append([name, *cells, *(f"{n:,}" for n in (tally.objects, tally.missed, tally.false))])
        bars.append(figures[0])
        if recall is not None:
            point = None if exact is None else (recall, exact)
            curves.append(Curve(name, f"AP50 {aps[1]:.3f}", [*precision[[_AT_50, _AT_75]]], point))
    columns = ["Class", "AP", "AP50", "AP75", "Precision", "Recall", "Objects", "Missed", "False"]
    note = f"Precision, recall and the counts are {rule}."
    page.tables.append(Table(f"{noun}, by class", note, columns, rows, bars))
    note = "Solid at an IoU of 0.5, and dashed at 0.75. The dot is at the score threshold."
    page.curves.append(Curves(f"{noun}: precision and recall", note, curves))


def _worst(
    metric: CocoMetric, found: Findings, threshold: float, masks: bool, rule: PixelRule
) -> list[Case]:
    tallies = found.matches.by_image(threshold)
    mistakes = {key: t.missed + t.false for key, t in tallies.items() if found.files.get(key)}
    worst = sorted(filter(mistakes.get, mistakes), key=lambda key: -mistakes[key])[:_WORST]
    classes, images = metric.dataset_meta["classes"], {i["id"]: i for i in metric.truth.images}
    labels = {number: classes.index(name) for number, name in found.names.items()}
    cases = []
    for key in worst:
        size, tally = (images[key]["width"], images[key]["height"]), tallies[key]
        labelled = [
            a for a in metric.truth.annotations if a["image_id"] == key and not a["iscrowd"]
        ]
        rows = [r for r in found.rows if r["image_id"] == key and r["score"] >= threshold]
        truth, made = (_objects(side, size, classes, labels, masks) for side in (labelled, rows))
        made = replace(made, scores=np.array([row["score"] for row in rows]))
        picture = compare_objects(
            read_image(Path(found.files[key]), size, rule), truth, made, _SIDE
        )
        caption = f"{tally.missed} of {tally.objects} missed, {tally.false} false"
        cases.append(Case(images[key]["file_name"], caption, picture))
    return cases


def _objects(
    rows: Sequence[Record],
    size: Size,
    classes: Sequence[str],
    labels: Mapping[int, int],
    masks: bool,
) -> Detections:
    """From COCO's annotations or results. `loadRes` has given the masks their boxes."""
    rows = [row for row in rows if row["category_id"] in labels]
    boxes = np.array([row["bbox"] for row in rows], float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    numbers = np.array([labels[row["category_id"]] for row in rows], int)
    patches = [Patch.from_coco(row["segmentation"], size) for row in rows] if masks else None
    return Detections(size, classes, boxes, numbers, None, patches)


def add_advice(page: Page, truth: CocoFile, found: Findings, threshold: float, masks: bool) -> None:
    known = [each for each in truth.annotations if each["category_id"] in found.names]
    objects = [each for each in known if not each["iscrowd"]]
    sizes = {image["id"]: (image["width"], image["height"]) for image in truth.images}
    verdicts = mistakes.verdicts_on(found.rows, known, sizes, masks)
    sure = [each for each in verdicts if each.score >= threshold]
    page.tables.append(_costs(mistakes.gains(verdicts, objects), "mask" if masks else "box"))
    page.tables.append(_counting(sure, objects, list(sizes), found.names, threshold))
    counts = mistakes.confusions(sure, objects, list(found.names))
    add_matrix(page, [*found.names.values(), "background"], counts, "objects")
    assert page.confusion is not None
    note = (
        f" They are counted at an IoU of 0.5, from a score of {threshold:.2f}. The background's "
        "column holds the missed objects, and its row the false detections."
    )
    page.confusion = page.confusion._replace(note=page.confusion.note + note)


def _costs(gains: Mapping[str, float], shape: str) -> Table:
    kinds = sorted(gains, key=lambda kind: -gains[kind])
    rows = [[mistakes.KINDS[kind], f"{gains[kind]:.3f}", _REMEDIES[kind]] for kind in kinds]
    note = (
        f"The {shape} AP50 that the model would gain if it made no mistake of that kind. The "
        "figures do not add up to the whole loss."
    )
    bars = [gains[kind] / (max(gains.values()) or 1) for kind in kinds]
    return Table("AP lost to each kind of error", note, ["Error", "AP50", "To try"], rows, bars)


def _counting(
    sure: Sequence[Verdict],
    objects: Sequence[Record],
    images: Sequence[Any],
    names: Mapping[int, str],
    threshold: float,
) -> Table:
    tallies = (
        Counter((each["image_id"], each["category_id"]) for each in objects),
        Counter((each.image, each.category) for each in sure),
    )
    # [labelled or predicted, classes, images]
    counts = np.array([[[tally[key, n] for key in images] for n in names] for tally in tallies])
    rows = []
    sides = [counts.sum(axis=1), *counts.swapaxes(0, 1)]
    for name, (labelled, predicted) in zip(["All objects", *names.values()], sides, strict=True):
        errors = predicted - labelled
        means = (f"{each.mean():.2f}" for each in (abs(errors), labelled, predicted))
        rows.append([name, *means, f"{errors.mean():+.2f}", f"{(errors == 0).mean():.0%}"])
    columns = ["Class", "Mean absolute error", "Labelled", "Predicted", "Bias", "Exact"]
    note = (
        f"Objects in an image, from a score of {threshold:.2f}. A positive bias counts too many. "
        "Exact is the share of the images whose count is right."
    )
    return Table("Counts per image", note, columns, rows)
