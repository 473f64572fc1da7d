"""Writes report.html at the end of `test`."""

import logging
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import Hook

from cmt_dense.runs.record import Note
from cmt_dense.tasks import task_of
from cmt_dense.viz.report import Page, Table
from cmt_dense.writing import write_atomically

REPORT_FILE = "report.html"


class ReportHook(Hook):
    """`threshold` is the score that did best on validation, if the run knows it."""

    def __init__(self, notes: Sequence[Note], threshold: float | None) -> None:
        self.notes, self.threshold = notes, threshold

    def before_test(self, runner: Any) -> None:
        self.evidence = task_of(runner.cfg).evidence(runner, self.threshold)

    def after_test_epoch(self, runner: Any, metrics: Mapping[str, Any] | None = None) -> None:
        if not is_main_process():
            return
        path = Path(runner.work_dir, REPORT_FILE)
        path.unlink(missing_ok=True)  # an earlier test's
        if not metrics:
            return
        page = Page(f"Evaluation of {Path(runner.cfg.filename).stem}", _facts(runner))
        page.notes = [note.text for note in self.notes if note.level >= logging.WARNING]
        figures = task_of(runner.cfg).figures_in(metrics)
        page.headlines = {figure.title: figure.text(metrics) for figure in figures}
        if self.evidence is not None:
            self.evidence.describe(page)
        else:
            rows = [[key, f"{x:.4g}"] for key, x in metrics.items() if isinstance(x, Real)]
            note = "Curves and the worst images need cmt_dense.CocoMetric, which --data sets."
            page.tables.append(Table("Figures", note, ["Name", "Value"], rows))
        write_atomically(path, page.render())


def _facts(runner: Any) -> dict[str, str]:
    cfg, task = runner.cfg, task_of(runner.cfg)
    facts = {"Checkpoint": str(cfg.load_from)}
    if split := task.split_of(cfg, "test"):
        facts["Data"] = str(split)
    facts["Images"] = f"{len(runner.test_dataloader.dataset):,}"
    if size := task.image_size(cfg):
        facts["Image size"] = "{} by {}".format(*size) + ", with --tta" * ("module" in cfg.model)
    return facts
