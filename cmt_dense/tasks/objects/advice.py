"""The parts of a detector's report that say what to mend next."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cmt_dense.data.labels.annotations import Record
from cmt_dense.data.labels.objects import CocoFile
from cmt_dense.tasks.confusions import add_matrix
from cmt_dense.tasks.objects import mistakes
from cmt_dense.tasks.objects.metric import Findings
from cmt_dense.tasks.objects.mistakes import Verdict
from cmt_dense.viz.report import Page, Table

_REMEDIES = {
    "class": "Label more of the confused classes",
    "place": "Train for longer, or at a larger --image-size",
    "both": "Train for longer",
    "duplicate": "Lower the IoU threshold of NMS",
    "background": "Look for missing labels with review",
    mistakes.MISSED: "Label more images, or raise --image-size",
}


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
