"""Writes predictions as a data set, for a person to correct in a labelling tool."""

import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cmt_dense.data.convert import classes_for, scene_of
from cmt_dense.data.names import folded
from cmt_dense.data.writers import WRITERS, Scene, save_pixels
from cmt_dense.errors import UserError
from cmt_dense.files import appearing_whole
from cmt_dense.inference.model import Model
from cmt_dense.inference.outputs import RANKING_FILE, Result, Summary, ranking, write_ranking
from cmt_dense.inference.sources import Source

_SPLIT = "train"


def write_label_set(out: Path, form: str, trained: Model, results: Iterable[Result]) -> Summary:
    task = trained.task
    if not task.is_dense:
        raise UserError(f"--format {form}: holds objects or masks. A classifier takes --format csv")
    if form == "masks" and not task.outputs.keys() & {"masks"} and not task.writes_masks:
        raise UserError("--format masks: this model finds boxes, and no masks")
    summary, scenes, lost = Summary([out]), list[Scene](), Counter[str]()
    found: list[tuple[Source, float | None]] = []
    classes = classes_for(trained.classes, task.writes_masks and form != "masks")
    with appearing_whole(out) as folder:
        (frames := folder / ".frames").mkdir()
        for result in results:
            if result.prediction is None:
                summary.errors.append(str(result.error))
                continue
            file = _file_of(result, frames)
            scenes.append(scene_of(file, result.prediction, classes, lost))
            found.append((result.source, task.judge.uncertainty(result.prediction)))
        if not scenes:
            raise UserError(summary.errors[0])
        uses = Counter(folded(scene.image.stem) for scene in scenes)
        for number, (source, doubt) in enumerate(found):
            image = scenes[number].image  # the copies share a folder, so namesakes take their own
            stem = _flat(source) if uses[folded(image.stem)] > 1 else image.stem
            scenes[number] = replace(scenes[number], stem=stem)
            summary.images.append({"file_name": stem + image.suffix, "uncertainty": doubt})
        WRITERS[form](folder, classes, {_SPLIT: scenes}, lost)
        shutil.rmtree(frames)
        summary.to_label, summary.lost = ranking(summary.images), dict(+lost)
        write_ranking(folder / RANKING_FILE, summary.to_label)
    return summary


def _file_of(result: Result, folder: Path) -> Path:
    """The input itself, or else a frame or an array, saved."""
    source, image = result.source, result.image
    if source.path is not None and result.frame is None:
        return source.path
    assert image is not None
    stem = _flat(source) + ("" if result.frame is None else f"_frame_{result.frame:06}")
    return save_pixels(image, folder, stem, ".jpg" if source.is_video else ".png")


def _flat(source: Source) -> str:
    return source.stem.replace("/", "_")
