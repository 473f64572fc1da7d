"""Writes predictions as a data set, for a person to correct in a labelling tool."""

import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cmt_dense.data.cache import reading_once
from cmt_dense.data.convert import mark_as_guesses, sample_of
from cmt_dense.data.names import folded
from cmt_dense.data.writers import WRITERS, Lost, save_pixels
from cmt_dense.errors import UserError
from cmt_dense.files import OutputFolder
from cmt_dense.inference.base import Model
from cmt_dense.inference.outputs import RANKING_FILE, Result, Summary, ranking, write_ranking
from cmt_dense.inference.sources import Source
from cmt_dense.structures import Sample
from cmt_dense.tasks import task_named

_SPLIT = "train"


def write_label_set(
    output: OutputFolder, form: str, trained: Model, results: Iterable[Result]
) -> Summary:
    task = task_named(trained.task.name)
    assert task is not None
    classes = task.classes_to_label(trained.classes, form)
    summary = Summary([output.path])
    samples: list[Sample] = []
    lost: Lost = Counter()
    found: list[tuple[Source, float | None]] = []
    with output.new_data_set() as folder:
        (frames := folder / ".frames").mkdir()
        for result in results:
            if result.prediction is None:
                summary.errors.append(str(result.error))
                continue
            file = _file_of(result, frames)
            samples.append(sample_of(result.prediction, file, classes, lost))
            found.append((result.source, result.prediction.uncertainty()))
        if not samples:
            raise UserError(summary.errors[0])
        uses = Counter(folded(sample.image.stem) for sample in samples)
        for number, (source, uncertainty) in enumerate(found):
            image = samples[number].image  # all copies share a folder, so stems must be unique
            stem = _flat(source) if uses[folded(image.stem)] > 1 else image.stem
            samples[number] = replace(samples[number], stem=stem)
            summary.images.append({"file_name": stem + image.suffix, "uncertainty": uncertainty})
        WRITERS[form](folder, classes, {_SPLIT: samples}, lost)
        shutil.rmtree(frames)
        with reading_once():
            mark_as_guesses(folder, form)
        summary.to_label = ranking(summary.images)
        summary.lost = dict(+lost)
        write_ranking(folder / RANKING_FILE, summary.to_label)
    return summary


def _file_of(result: Result, folder: Path) -> Path:
    """Returns the input's own file, or saves a frame or an array in `folder` and returns that."""
    source = result.source
    image = result.image
    if source.path is not None and result.frame is None:
        return source.path
    assert image is not None
    stem = _flat(source) + ("" if result.frame is None else f"_frame_{result.frame:06}")
    return save_pixels(image, folder, stem, ".jpg" if source.is_video else ".png")


def _flat(source: Source) -> str:
    return source.stem.replace("/", "_")
