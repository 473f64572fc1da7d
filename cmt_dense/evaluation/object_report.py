"""A detector's part of the report: AP by class, curves, error analysis and the worst images."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cmt_dense.errors import UserError
from cmt_dense.evaluation import mistakes
from cmt_dense.evaluation.matching import AT_50, AT_75
from cmt_dense.evaluation.mistakes import Verdict
from cmt_dense.evaluation.objects import ObjectRow, ObjectScorer, Tally, compare_objects
from cmt_dense.evaluation.scorer import ReadImage, add_matrix
from cmt_dense.structures import Detections, Record
from cmt_dense.viz.pages import Case, Curve, Curves, Page, Table

_WORST = 12
_SIDE = 548
_NOUNS = {"bbox": "Boxes", "segm": "Masks"}

_REMEDIES = {
    "class": "Label more of the confused classes",
    "place": "Train for longer, or at a larger --image-size",
    "both": "Train for longer",
    "duplicate": "Lower the IoU threshold of NMS",
    "background": "Look for missing labels with review",
    mistakes.MISSED: "Label more images, or raise --image-size",
}


def describe_objects(
    scorer: ObjectScorer, page: Page, read_image: ReadImage, threshold: float | None
) -> None:
    origin = "which had the best F1 on validation"
    if threshold is None:
        threshold = scorer.best_threshold(scorer.kinds[0])[0]
        origin = "which has the best F1 on these images"
    rule = f"at an IoU of 0.5, from a score of {threshold:.2f}, {origin}"
    for kind in scorer.kinds:
        _add_classes(page, scorer, kind, threshold, rule)
    _add_advice(page, scorer, threshold)
    page.cases = list(_worst(scorer, read_image, threshold))
    page.cases_note = f"By missed and false {_NOUNS[scorer.main_kind].lower()}, {rule}."
    page.cases_note += (
        " A false one may be an object that lacks its label." if page.cases else " None has any."
    )


def _worst(scorer: ObjectScorer, read_image: ReadImage, threshold: float) -> Iterator[Case]:
    tallies = scorer.tallies(scorer.main_kind, threshold)[0]
    flawed = [pair for pair in zip(scorer.rows, tallies, strict=True) if _mistakes(pair[1])]
    for row, tally in sorted(flawed, key=lambda pair: -_mistakes(pair[1]))[:_WORST]:
        try:
            image = read_image(row.sample)
        except UserError:  # the loader left it out, so only its labels are known
            continue
        truth = scorer.labelled(row.sample).objects
        picture = compare_objects(image, truth, _scored(scorer, row).at_threshold(threshold), _SIDE)
        caption = f"{tally.missed} of {tally.objects} missed, {tally.false} false"
        yield Case(row.sample.image.name, caption, picture)


def _mistakes(tally: Tally) -> int:
    return tally.missed + tally.false


def _scored(scorer: ObjectScorer, row: ObjectRow) -> Detections:
    """Returns the detections with the scores and shapes (box or mask) that the main metric uses."""
    if not scorer.with_masks:
        return replace(row.found, patches=None)
    has_own_scores = row.found.mask_scores is not None
    return replace(row.found, scores=row.found.mask_scores) if has_own_scores else row.found


def _add_classes(page: Page, scorer: ObjectScorer, kind: str, threshold: float, rule: str) -> None:
    noun = _NOUNS[kind]
    tallies = scorer.tallies(kind, threshold)[1]
    rows = []
    bars = []
    curves = []
    for name, tally, precision in zip(scorer.classes, tallies, scorer.curves(kind), strict=True):
        aps = [precision.mean(), precision[AT_50].mean(), precision[AT_75].mean()]
        recall = tally.found / tally.objects if tally.objects else None
        exact = tally.found / (tally.found + tally.false) if tally.found + tally.false else None
        figures = [ap if tally.objects else None for ap in aps] + [exact, recall]
        cells = ["–" if value is None else f"{value:.3f}" for value in figures]
        rows.append([name, *cells, *(f"{n:,}" for n in (tally.objects, tally.missed, tally.false))])
        bars.append(figures[0])
        if recall is not None:
            point = None if exact is None else (recall, exact)
            curves.append(Curve(name, f"AP50 {aps[1]:.3f}", [*precision[[AT_50, AT_75]]], point))
    columns = ["Class", "AP", "AP50", "AP75", "Precision", "Recall", "Objects", "Missed", "False"]
    note = f"Precision, recall and the counts are {rule}."
    page.tables.append(Table(f"{noun}, by class", note, columns, rows, bars))
    note = "Solid at an IoU of 0.5, and dashed at 0.75. The dot is at the score threshold."
    page.curves.append(Curves(f"{noun}: precision and recall", note, curves))


def _add_advice(page: Page, scorer: ObjectScorer, threshold: float) -> None:
    """Adds the AP lost to each kind of error, the counts per image, and the confusion matrix."""
    names = dict(enumerate(scorer.classes))
    known: list[Record] = []
    results = []
    for image, row in enumerate(scorer.rows):
        for each in row.sample.objects():
            known.append({**each, "image_id": image, "id": len(known)})
        results += [{**each, "image_id": image} for each in _scored(scorer, row).rows(list(names))]
    objects = [each for each in known if not each["iscrowd"]]
    sizes = {image: row.sample.size for image, row in enumerate(scorer.rows)}
    verdicts = mistakes.verdicts_on(results, known, sizes, scorer.with_masks)
    sure = [each for each in verdicts if each.score >= threshold]
    shape = "mask" if scorer.with_masks else "box"
    page.tables.append(_error_table(mistakes.gains(verdicts, objects), shape, page.is_undertrained))
    page.tables.append(_count_table(sure, objects, list(sizes), names, threshold))
    counts = mistakes.confusions(sure, objects, list(names))
    add_matrix(page, [*scorer.classes, "background"], counts, "objects")
    assert page.confusion is not None
    note = (
        f" They are counted at an IoU of 0.5, from a score of {threshold:.2f}. The background's "
        "column holds the missed objects, and its row the false detections."
    )
    page.confusion = page.confusion._replace(note=page.confusion.note + note)


def _error_table(gains: Mapping[str, float], shape: str, is_undertrained: bool) -> Table:
    kinds = sorted(gains, key=lambda kind: -gains[kind])
    remedies = dict.fromkeys(kinds, _REMEDIES["both"]) if is_undertrained else _REMEDIES
    rows = [[mistakes.KINDS[kind], f"{gains[kind]:.3f}", remedies[kind]] for kind in kinds]
    note = (
        f"The {shape} AP50 that the model would gain if it made no mistake of that kind. The "
        "figures do not add up to the whole loss."
    )
    bars = [gains[kind] / (max(gains.values()) or 1) for kind in kinds]
    return Table("AP lost to each kind of error", note, ["Error", "AP50", "To try"], rows, bars)


def _count_table(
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
