"""Writes report.html at the end of `test`."""

import logging
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import Hook

from cmt_dense.engine.atomic import write_atomically
from cmt_dense.engine.coco_metric import CocoMetric
from cmt_dense.engine.config_tree import is_classifier, is_semantic
from cmt_dense.engine.data_checks import Note, split_of
from cmt_dense.engine.image_size import image_size_of
from cmt_dense.engine.report_labels import ClassEvidence, PixelEvidence
from cmt_dense.engine.report_objects import describe_objects
from cmt_dense.viz.report import Page, Table

REPORT_FILE = "report.html"

_HEADLINES = {
    "coco/segm_mAP": "mask mAP",
    "coco/segm_mAP_50": "mask AP50",
    "coco/bbox_mAP": "box mAP",
    "coco/bbox_mAP_50": "box AP50",
    "coco/bbox_mAP_75": "box AP75",
    "mIoU": "mIoU",
    "mAcc": "mean accuracy",
    "aAcc": "pixel accuracy",
    "accuracy/top1": "top-1",
    "accuracy/top5": "top-5",
    "accuracy/mean_per_class": "mean per class",
}


class ReportHook(Hook):
    """`threshold` is the score that did best on validation, if the run knows it."""

    def __init__(self, notes: Sequence[Note], threshold: float | None) -> None:
        self.notes, self.threshold = notes, threshold
        self.evidence: ClassEvidence | PixelEvidence | None = None
        self.coco: CocoMetric | None = None

    def before_test(self, runner: Any) -> None:
        metrics = runner.test_evaluator.metrics
        if is_semantic(runner.cfg) or is_classifier(runner.cfg):
            kind = PixelEvidence if is_semantic(runner.cfg) else ClassEvidence
            self.evidence = kind(runner.test_dataloader.dataset, runner.distributed)
            metrics.append(self.evidence)
        self.coco = next((metric for metric in metrics if isinstance(metric, CocoMetric)), None)
        if self.coco is not None:
            self.coco.findings = {}

    def after_test_epoch(self, runner: Any, metrics: Mapping[str, Any] | None = None) -> None:
        if not is_main_process():
            return
        path = Path(runner.work_dir, REPORT_FILE)
        path.unlink(missing_ok=True)  # an earlier test's
        if not metrics:
            return
        page = Page(f"Evaluation of {Path(runner.cfg.filename).stem}", _facts(runner))
        page.notes = [note.text for note in self.notes if note.level >= logging.WARNING]
        for key in filter(metrics.__contains__, _HEADLINES):
            page.headlines[_HEADLINES[key]] = f"{metrics[key]:.{3 if 'coco' in key else 2}f}"
        if self.evidence is not None:
            self.evidence.describe(page)
        elif self.coco is not None and self.coco.findings:
            describe_objects(page, self.coco, self.threshold)
        else:
            rows = [[key, f"{x:.4g}"] for key, x in metrics.items() if isinstance(x, Real)]
            note = "Curves and the worst images need cmt_dense.CocoMetric, which --data sets."
            page.tables.append(Table("Figures", note, ["Name", "Value"], rows))
        write_atomically(path, page.render())


def _facts(runner: Any) -> dict[str, str]:
    cfg, split = runner.cfg, split_of(runner.cfg, "test")
    facts = {"Checkpoint": str(cfg.load_from)}
    if split is not None:
        place = getattr(split, "annotations", None) or getattr(split, "folder", None)
        part = split.side or getattr(split, "part", None) or getattr(split, "name", None)
        facts["Data"] = f"{place} ({part})" if part else str(place)
    facts["Images"] = f"{len(runner.test_dataloader.dataset):,}"
    if size := image_size_of(cfg):
        facts["Image size"] = "{} by {}".format(*size) + ", with --tta" * ("module" in cfg.model)
    return facts
