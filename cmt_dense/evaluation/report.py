"""Writes the report and the pictures of `test`."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import is_main_process
from mmengine.hooks import Hook

from cmt_dense.data.files import IMAGE_SUFFIXES
from cmt_dense.data.mm.load_image import image_of, rule_of
from cmt_dense.evaluation.evaluator import SCORERS
from cmt_dense.evaluation.scorer import Scorer, ScorerMetric
from cmt_dense.files import OutputFolder
from cmt_dense.media.images import read_image
from cmt_dense.runner.time_budget import describe_if_short
from cmt_dense.runs.record import Note
from cmt_dense.structures import Sample
from cmt_dense.tasks import task_of
from cmt_dense.tasks.data import data_side
from cmt_dense.viz.pages import Page, Table

REPORT_FILE = "report.html"

_VIEWABLE = IMAGE_SUFFIXES - {".avif", ".heic", ".heif"}
_SIDES = (400, 1600)  # the least and most of an image's longer side


class ReportHook(Hook):
    """Writes report.html after a test.

    `threshold` is the score that did best on validation, if the run knows it. `steps` is the
    length of its training, or 0.
    """

    def __init__(self, notes: list[Note], threshold: float | None, steps: int) -> None:
        self.notes = notes
        self.threshold = threshold
        self.steps = steps

    def before_test(self, runner: Any) -> None:
        metrics = runner.test_evaluator.metrics
        if not any(isinstance(metric, ScorerMetric) for metric in metrics):
            metrics.append(ScorerMetric(collect_device="gpu" if runner.distributed else "cpu"))
            metrics[-1].scorer = _scorer_for(runner)
        self._metric = next(metric for metric in metrics if isinstance(metric, ScorerMetric))

    def after_test_epoch(self, runner: Any, metrics: Mapping[str, Any] | None = None) -> None:
        if not is_main_process():
            return
        output = OutputFolder(runner.work_dir, "--work-dir")
        if not metrics:
            output.remove(REPORT_FILE)  # an earlier test's
            return
        page = Page(f"Evaluation of {Path(runner.cfg.filename).stem}", _facts(runner))
        if short := describe_if_short(self.steps, task_of(runner.cfg).is_weak(metrics)):
            self.notes.insert(0, Note(short, is_caveat=True))
            page.is_undertrained = True
        page.notes = [note.text for note in self.notes if note.level >= logging.WARNING]
        figures = task_of(runner.cfg).figures_in(metrics)
        page.headlines = {figure.title: figure.text(metrics) for figure in figures}
        if self._metric.scorer.rows:
            read = partial(_read_sample, runner.test_dataloader.dataset)
            self._metric.scorer.describe(page, read, self.threshold)
        else:
            rows = [[key, f"{x:.4g}"] for key, x in metrics.items() if isinstance(x, Real)]
            note = "Curves and the worst images need cmt_dense.CocoMetric, which --data sets."
            page.tables.append(Table("Figures", note, ["Name", "Value"], rows))
        output.write(REPORT_FILE, page.render())


def _scorer_for(runner: Any) -> Scorer[Any, Any]:
    classes = runner.test_dataloader.dataset.metainfo.get("classes") or ()
    return SCORERS[task_of(runner.cfg).name](classes)


def _read_sample(dataset: Any, sample: Sample) -> np.ndarray:
    if sample.index is None:
        return read_image(sample.image, sample.size, rule_of(dataset))
    record = dataset.get_data_info(sample.index)
    return record["img"] if "img" in record else image_of(record)


def _facts(runner: Any) -> dict[str, str]:
    cfg = runner.cfg
    task = task_of(runner.cfg)
    facts = {"Checkpoint": str(cfg.load_from)}
    if split := data_side(task).split_of(cfg, "test"):
        facts["Data"] = str(split)
    facts["Images"] = f"{len(runner.test_dataloader.dataset):,}"
    if size := task.image_size(cfg):
        tta = ", with --tta" if "module" in cfg.model else ""
        facts["Image size"] = "{} by {}".format(*size) + tta
    return facts


class PicturesHook(Hook):
    """Draws each image's labels beside its predictions, for `test --show-dir`.

    The stock hooks read the image by themselves, wrongly for 16 bits and some EXIF rotations, and
    their font lacks most scripts.
    """

    def __init__(self, folder: Path, threshold: float, images: Sequence[Path]) -> None:
        self.folder = folder
        self.threshold = threshold
        # All are named at once, since each process of a test sees only some of them.
        first = {image.name: image for image in reversed(images)}
        self._names = {
            image: image.name if first[image.name] == image else f"{image.stem}_{n}{image.suffix}"
            for n, image in enumerate(images)
        }

    def after_test_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Sequence[Any] = ()
    ) -> None:
        dataset = runner.test_dataloader.dataset
        scorer = _scorer_for(runner)
        for sample in outputs:
            path = Path(sample.img_path)
            name = self._names.get(path, path.name)
            size = (sample.ori_shape[1], sample.ori_shape[0])
            image = read_image(path, size, rule_of(dataset))
            side = int(np.clip(max(size), *_SIDES))
            picture = scorer.draw_tested(sample.to_dict(), image, side, self.threshold)
            picture.save(self.folder / picture_name(name))


def picture_name(name: str) -> str:
    """Returns the file name for an image's picture, in a format that any viewer opens."""
    return name if Path(name).suffix.lower() in _VIEWABLE else f"{name}.jpg"
