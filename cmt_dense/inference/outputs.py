"""Writes predictions and their tables into a folder, atomically. A stopped run can resume."""

import json
import shutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from cmt_dense.data.files import Unused
from cmt_dense.errors import UserError
from cmt_dense.files import OutputFolder, locked, remove_partial_files, writing_to
from cmt_dense.inference.base import Model
from cmt_dense.inference.journal import UNFINISHED, Journal
from cmt_dense.inference.sources import Source
from cmt_dense.inference.tracking import TRACK_COLUMNS, TRACKS_FILE, TRACKS_FOLDER, TrackWriter
from cmt_dense.media.header import Moment
from cmt_dense.media.masks import write_mask
from cmt_dense.structures import Classification, Detections, Identities, Prediction, Segmentation
from cmt_dense.viz.tables import csv_file, write_csv

OBJECTS_FILE = "objects.csv"
RANKING_FILE = "to_label.csv"
_ORIGIN = ("image_id", "file_name", "frame")

Row = Mapping[str, Any]

INDEX_FILE = "index.json"
RESULTS_FILE = "predictions.json"
PICTURES_FOLDER = "pictures"
MASKS_FOLDER = "masks"
_FIGURES = ("uncertainty", "seconds", "tally")


def ranking(images: Iterable[Row]) -> list[dict[str, Any]]:
    """Returns the images that have an `uncertainty`, the most uncertain first."""
    rated = (image for image in images if image.get("uncertainty") is not None)
    keys = ("file_name", "frame", "uncertainty")
    ranked = sorted(rated, key=lambda image: -image["uncertainty"])
    rounded = ({**image, "uncertainty": round(image["uncertainty"], 4)} for image in ranked)
    return [{key: image[key] for key in keys if key in image} for image in rounded]


def write_ranking(path: Path, ranked: Iterable[Row]) -> None:
    rows = ([n, x["file_name"], x.get("frame"), x["uncertainty"]] for n, x in enumerate(ranked, 1))
    write_csv(path, ["rank", "file_name", "frame", "uncertainty"], rows)


def tally_columns(classes: Sequence[str]) -> list[str]:
    origin = [*_ORIGIN, "seconds"]
    return [*origin, *(f"{name} (class)" if name in origin else name for name in classes)]


def tally_cells(image: Row, classes: Sequence[str]) -> list[Any]:
    origin = map(image.get, ("id", *_ORIGIN[1:], "seconds"))
    return [*origin, *(image["tally"].get(name, 0) for name in classes)]


def object_columns(is_tracked: bool) -> list[str]:
    columns = [*_ORIGIN, "class", "score", "xmin", "ymin", "xmax", "ymax", "area"]
    return columns + ["track_id"] * is_tracked


def object_cells(row: Row, names: Mapping[int, str]) -> list[Any]:
    (x, y, width, height) = row["bbox"]
    mask = row.get("segmentation")
    area = float(rle.area(mask)) if mask else width * height
    sizes = (round(value, 1) for value in (x, y, x + width, y + height, area))
    cells = [*map(row.get, _ORIGIN), names[row["category_id"]], round(row["score"], 4), *sizes]
    return [*cells, row["track_id"]] if "track_id" in row else cells


def _rows_in(results: Path) -> Iterator[Row]:
    with results.open("rb") as file:  # predictions.json has one row per line
        yield from (json.loads(line.rstrip(b",\n")) for line in file if line.startswith(b"{"))


@dataclass(frozen=True, eq=False)
class Result:
    """One image, or one frame of a video, with its prediction or the reason that it has none."""

    source: Source
    frame: int | None = None  # of a video or a stack of pages, from 0
    image: np.ndarray | None = None  # as the model saw it: 8-bit RGB, or its bands
    prediction: Prediction | None = None
    error: str | None = None  # why there is no image and no prediction
    moment: Moment | None = None  # of a video's frame

    @property
    def name(self) -> str:
        return self.source.name

    def draw(self) -> Image.Image:
        """Returns the image with its prediction drawn on it."""
        if self.prediction is None or self.image is None:
            raise UserError(str(self.error))
        return self.prediction.draw(self.image)


@dataclass
class Summary:
    """What `Predictor.save` wrote. `images` and `errors` are as in index.json."""

    written: list[Path] = field(default_factory=list)  # files and folders
    images: list[dict[str, Any]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    matched: int = 0  # how many images have their ids from `annotations`
    annotations: Path | None = None
    taken_up: int = 0  # how many inputs an earlier, stopped prediction had finished
    unused: Sequence[Unused] = ()  # the files in the input folders that were not used
    to_label: list[dict[str, Any]] = field(default_factory=list)  # the most uncertain first
    lost: dict[str, int] = field(default_factory=dict)  # what a label format cannot hold
    counts: dict[str, int] | None = None  # with tracking, the objects of each class, each once
    # Of a live source, whose `images` are not listed.
    frames: int = 0
    skipped: int = 0  # the frames that came while the model was busy
    drops: int = 0  # how often it had to be opened again


# Returns the prediction that a stopped run made for a frame, or None if it did not get that far.
Recall = Callable[[Source, int], Prediction | None]


@dataclass
class Outputs(ABC):
    """Writes the files of one `predict` command. Each kind of prediction has a subclass."""

    folder: OutputFolder
    trained: Model
    identities: Identities
    pictures: bool
    threshold: float
    unused: Sequence[Unused]
    with_tables: bool = False
    is_tracked: bool = False

    results_name: ClassVar[str]  # the file or the folder that holds the predictions
    table_names: ClassVar[tuple[str, ...]]  # of --format csv; the first has a row for each image

    def write(
        self,
        sources: Sequence[Source],
        predict: Callable[[Sequence[Source], Recall], Iterable[Result]],
        method: str,
    ) -> Summary:
        """Predicts and writes. A stopped run is resumed if the digest `method` is unchanged."""
        path = self.folder.path
        names = [self.results_name]
        if self.pictures:
            names.append(PICTURES_FOLDER)
        if self.with_tables:
            names += [*self.table_names, RANKING_FILE]
        if self.is_tracked:
            names += [TRACKS_FOLDER, TRACKS_FILE]
        summary = Summary([path / name for name in names], unused=self.unused)
        summary.annotations = self.identities.annotations
        summary.matched = sum("id" in record for record in self.identities.known.values())
        scratch = path / UNFINISHED
        with writing_to(path):
            self._require_free(names, sources)
            scratch.mkdir(parents=True, exist_ok=True)
            with locked(scratch, f"{path}: another prediction is writing there", wait=0):
                remove_partial_files(path)
                self.folder = OutputFolder(path)  # reread its manifest, now under the lock
                ids = (list(self.identities.category_ids), repr(self.identities.unused_ids))
                job = (
                    method,
                    self.pictures,
                    self.threshold,
                    ids,
                    self.with_tables,
                    self.is_tracked,
                )
                self._journal = Journal(self.folder, job)
                self._go_on(sources, predict, summary)
                self.folder.compact()
            shutil.rmtree(scratch, ignore_errors=True)
        return summary

    @abstractmethod
    def _add(self, image: dict[str, Any], prediction: Any) -> None:
        """Writes the prediction for one row of the index."""

    @abstractmethod
    def _finish(self) -> dict[str, Any]:
        """Writes the files that cover all images, and returns extra fields for the index."""

    def _files_of(self, source: Source, frame: int | None) -> dict[str, str]:
        """Names the files that are written for one image, by their keys in the index."""
        files = {"tracks": f"{TRACKS_FOLDER}/{source.sequence}.txt"} if source.sequence else {}
        name = f"{source.stem}.mp4" if source.is_video else f"{_stem(source, frame)}.jpg"
        return {"picture": f"{PICTURES_FOLDER}/{name}", **files} if self.pictures else files

    def _require_free(self, names: list[str], sources: Sequence[Source]) -> None:
        written_in = {name.partition("/")[0] for name in self.folder.listed_files()}
        for name in (*names, INDEX_FILE):
            path = self.folder.path / name
            is_ours_or_empty = path.is_dir() and (name in written_in or not any(path.iterdir()))
            if Path(name).suffix or not is_ours_or_empty:  # a data set has a masks/ too
                self.folder.require_replaceable(name)
            real = path.resolve()
            if any(s.path and s.path.resolve().is_relative_to(real) for s in sources):
                raise UserError(f"{path}: holds an input, which could be lost. Pass another --out")
        for source in sources:
            frames: Iterable[int | None] = range(source.count()) if source.has_frames else [None]
            files = {name for frame in frames for name in self._files_of(source, frame).values()}
            self.folder.require_replaceable(*sorted(files))

    def _go_on(
        self, sources: Sequence[Source], predict: Callable[..., Iterable[Result]], summary: Summary
    ) -> None:
        journal = self._journal
        known = self.identities.known
        # A tracker must see a sequence of images from its start, so those are never taken up.
        keys = {
            s: journal.key_of(s, s.path and known.get(s.path)) if s.position is None else None
            for s in sources
        }
        journal.take_up(keys.values())
        summary.taken_up = len(journal.entries)
        for source, entry in zip(sources, journal.entries, strict=False):
            for _ in entry.images:
                self.identities.image(source.path, source.name)  # skips the ids already given out

        def recall(source: Source, frame: int) -> Prediction | None:
            key = keys[source]
            kind = self.trained.task.prediction
            return journal.recall(key, frame, kind, self.trained.classes) if key else None

        try:
            results = predict(sources[summary.taken_up :], recall)
            for source, group in groupby(results, lambda result: result.source):
                journal.add(keys[source], *self._write_source(source, keys[source], group))
        finally:
            if journal.entries:  # with nothing done, keep an earlier prediction's results
                self._write_results(summary, is_finished=len(journal.entries) == len(sources))

    def _write_source(
        self, source: Source, key: str | None, results: Iterable[Result]
    ) -> tuple[list[dict[str, Any]], list[str]]:
        """Returns the source's rows of the index, and its errors."""
        images = []
        errors = []
        with ExitStack() as held:
            video = None
            for result in results:
                if result.image is None or result.prediction is None:
                    errors.append(str(result.error))
                    continue
                image = self.identities.image(source.path, source.name)
                if result.frame is not None:
                    image["frame"] = result.frame
                    if key:
                        self._journal.keep(key, result.frame, result.prediction)
                if source.position is not None:
                    image["frame"] = source.position
                if source.sequence:
                    image["sequence"] = source.sequence
                height, width = result.image.shape[:2]
                image |= {"width": width, "height": height, **self._files_of(source, result.frame)}
                self._add(image, result.prediction)
                if self.pictures and result.moment is None:
                    with self.folder.writing(image["picture"]) as path:
                        result.draw().save(path, quality=92, subsampling=0)
                elif self.pictures and result.moment is not None:
                    if video is None:
                        from cmt_dense.media.video import VideoWriter  # FFmpeg is slow to load

                        path = held.enter_context(self.folder.writing(image["picture"]))
                        video = held.enter_context(closing(VideoWriter(path)))
                    video.write(result.draw(), result.moment)
                image["source"] = source.path and str(source.path)
                images.append(image | self._figures(result, result.prediction))
                if not source.has_frames:
                    break  # asking for more would first predict the next source
        return images, errors

    def _figures(self, result: Result, found: Prediction) -> dict[str, Any]:
        """Returns what the journal keeps of an image, beyond its row in the index."""
        is_labelled = result.source.path in self.identities.known
        uncertainty = None if is_labelled else found.uncertainty()
        seconds = result.moment and round(float(result.moment.start), 3)
        tally = found.tally() if self.with_tables else None
        return dict(zip(_FIGURES, (uncertainty, seconds, tally), strict=True))

    @property
    def _class_names(self) -> dict[int, str]:
        return dict(zip(self.identities.category_ids, self.trained.classes, strict=True))

    def _write_results(self, summary: Summary, is_finished: bool) -> None:
        images = [image for entry in self._journal.entries for image in entry.images]
        summary.images = [{k: v for k, v in x.items() if k not in _FIGURES} for x in images]
        summary.to_label = ranking(images)
        summary.errors = [error for entry in self._journal.entries for error in entry.errors]
        own_fields = self._finish()
        summary.counts = own_fields.get("counts")
        if self.with_tables:
            with self.folder.writing(self.table_names[0]) as path:
                classes = self.trained.classes
                write_csv(path, tally_columns(classes), (tally_cells(x, classes) for x in images))
            with self.folder.writing(RANKING_FILE) as path:
                write_ranking(path, summary.to_label)
        files = self.folder.listed_files()
        files.pop(INDEX_FILE, None)
        index = {
            "made_by": "cmt-dense predict",
            "checkpoint": self.trained.checkpoint,
            "task": self.trained.task.name,
            "finished": is_finished,
            **own_fields,
            "categories": [{"id": key, "name": name} for key, name in self._class_names.items()],
            "images": summary.images,
            "errors": summary.errors,
            "files": files,
            "to_label": summary.to_label,
            "unused": [{"path": str(path), "reason": reason} for path, reason in self.unused],
        }
        self.folder.write(INDEX_FILE, json.dumps(index, indent=1))


class ClassOutputs(Outputs):
    """Writes predictions as the rows of predictions.json."""

    results_name = RESULTS_FILE
    table_names: ClassVar[tuple[str, ...]] = ("scores.csv",)

    def _add(self, image: dict[str, Any], prediction: Any) -> None:
        origin = {"image_id": image["id"], "file_name": image["file_name"]}
        origin |= {key: image[key] for key in ("frame", "sequence") if key in image}
        rows = prediction.rows(self.identities.category_ids)
        self._journal.add_rows(origin | row for row in rows)

    def _finish(self) -> dict[str, Any]:
        with self.folder.writing(RESULTS_FILE) as path:
            self._journal.copy_rows(path)
        return {}


class ObjectOutputs(ClassOutputs):
    """Writes predictions.json, plus the threshold and a table of the objects that reach it."""

    table_names = ("counts.csv", OBJECTS_FILE)

    def _finish(self) -> dict[str, Any]:
        super()._finish()
        results = self.folder.path / RESULTS_FILE
        if self.with_tables:
            shown = (
                x for x in _rows_in(results) if x["score"] >= self.threshold or x.get("track_id")
            )
            names = self._class_names
            with self.folder.writing(OBJECTS_FILE) as path:
                write_csv(
                    path, object_columns(self.is_tracked), (object_cells(x, names) for x in shown)
                )
        counts = {"counts": self._write_tracks(results)} if self.is_tracked else {}
        return {"threshold": self.threshold, **counts}

    def _write_tracks(self, results: Path) -> dict[str, int]:
        """Returns how many objects of each class were tracked."""
        images = (image for entry in self._journal.entries for image in entry.images)
        frames = groupby(_rows_in(results), itemgetter("sequence", "frame"))
        due, rows = next(frames, (None, iter(())))
        counts = Counter[str]()
        with self.folder.writing(TRACKS_FILE) as table, csv_file(table, TRACK_COLUMNS) as write_row:
            for (name, file), own in groupby(images, itemgetter("sequence", "tracks")):
                with self.folder.writing(file) as path, path.open("w", encoding="ascii") as boxes:
                    writer = TrackWriter(name, self._class_names, boxes, write_row)
                    for image in own:
                        if due == (name, frame := image["frame"]):  # a frame may have no rows
                            writer.add(frame, frame, image["seconds"], rows)
                            due, rows = next(frames, (None, iter(())))
                    writer.close()
                counts += writer.counts
        return dict(counts)


class MaskOutputs(Outputs):
    """Writes a PNG for each image."""

    results_name = MASKS_FOLDER
    table_names = ("shares.csv",)

    def _files_of(self, source: Source, frame: int | None) -> dict[str, str]:
        mask = f"{MASKS_FOLDER}/{_stem(source, frame)}.png"
        return {"mask": mask, **super()._files_of(source, frame)}

    def _add(self, image: dict[str, Any], prediction: Segmentation) -> None:
        with self.folder.writing(image["mask"]) as path:
            write_mask(path, prediction.labels, self.trained.metainfo)

    def _finish(self) -> dict[str, Any]:
        return {}


OUTPUTS: dict[type, type[Outputs]] = {
    Detections: ObjectOutputs,
    Segmentation: MaskOutputs,
    Classification: ClassOutputs,
}


def _stem(source: Source, frame: int | None) -> str:
    return source.stem if frame is None else f"{source.stem}/{frame:06}"
