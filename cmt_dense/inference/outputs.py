"""Writes predictions into a folder. Each file appears whole, and a stopped run can go on."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from cmt_dense.data.unused_files import Unused
from cmt_dense.errors import UserError
from cmt_dense.files import writing_to
from cmt_dense.inference.journal import INDEX_FILE, MARK, RESULTS_FILE, UNFINISHED, Journal, Ledger
from cmt_dense.inference.model import Model
from cmt_dense.inference.sources import Source
from cmt_dense.media.masks import write_mask
from cmt_dense.media.video import Moment, VideoWriter
from cmt_dense.runs.work_dir import locked
from cmt_dense.structures import Prediction, Segmentation
from cmt_dense.tasks.identities import Identities
from cmt_dense.viz.tables import write_csv

OBJECTS_FILE, RANKING_FILE = "objects.csv", "to_label.csv"
_ORIGIN = ("image_id", "file_name", "frame")

Row = Mapping[str, Any]

PICTURES, MASKS = "pictures", "masks"
_FIGURES = ("uncertainty", "seconds", "tally")


def ranking(images: Iterable[Row]) -> list[dict[str, Any]]:
    """Those with an `uncertainty`, the greatest first."""
    rated = (image for image in images if image.get("uncertainty") is not None)
    keys = ("file_name", "frame", "uncertainty")
    ranked = sorted(rated, key=lambda image: -image["uncertainty"])
    rounded = ({**image, "uncertainty": round(image["uncertainty"], 4)} for image in ranked)
    return [{key: image[key] for key in keys if key in image} for image in rounded]


def write_ranking(path: Path, ranked: Iterable[Row]) -> None:
    rows = ([n, x["file_name"], x.get("frame"), x["uncertainty"]] for n, x in enumerate(ranked, 1))
    write_csv(path, ["rank", "file_name", "frame", "uncertainty"], rows)


def write_tallies(path: Path, images: Iterable[Row], classes: Sequence[str]) -> None:
    """A row for each image, and a column for each class."""
    origin = [*_ORIGIN, "seconds"]
    rows = (
        [x["id"], *map(x.get, origin[1:]), *(x["tally"].get(name, 0) for name in classes)]
        for x in images
    )
    write_csv(path, [*origin, *(f"{n} (class)" if n in origin else n for n in classes)], rows)


def write_objects(path: Path, results: Path, names: Mapping[int, str], threshold: float) -> None:
    """From predictions.json, which has a line for each object."""

    def rows() -> Iterator[list[Any]]:
        with results.open("rb") as file:
            for row in (json.loads(line.rstrip(b",\n")) for line in file if line.startswith(b"{")):
                if row["score"] >= threshold:
                    (x, y, width, height), mask = row["bbox"], row.get("segmentation")
                    area = float(rle.area(mask)) if mask else width * height
                    sizes = (round(value, 1) for value in (x, y, x + width, y + height, area))
                    name, score = names[row["category_id"]], round(row["score"], 4)
                    yield [*map(row.get, _ORIGIN), name, score, *sizes]

    write_csv(path, [*_ORIGIN, "class", "score", "xmin", "ymin", "xmax", "ymax", "area"], rows())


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
        """The image with its prediction on it."""
        if self.prediction is None or self.image is None:
            raise UserError(str(self.error))
        return self.prediction.draw(self.image)


@dataclass
class Summary:
    """What `Predictor.save` wrote. `images` and `errors` are as in index.json."""

    written: list[Path] = field(default_factory=list)  # files and folders
    images: list[dict[str, Any]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    matched: int = 0  # the images that have their ids from `annotations`
    annotations: Path | None = None
    taken_up: int = 0  # the inputs that a stopped prediction had done
    unused: Sequence[Unused] = ()  # what else the folders hold
    to_label: list[dict[str, Any]] = field(default_factory=list)  # the most uncertain first
    lost: dict[str, int] = field(default_factory=dict)  # what a label format cannot hold


# The prediction that a stopped run made for a video's frame, if it came that far.
Recall = Callable[[Source, int], Prediction | None]


@dataclass
class Outputs:
    folder: Path
    trained: Model
    identities: Identities
    pictures: bool
    threshold: float
    unused: Sequence[Unused]
    with_tables: bool = False

    @staticmethod
    def earlier_folders(folder: Path) -> list[Path]:
        """Those that an earlier prediction wrote, whose images are no inputs."""
        return [folder / name for name in filter(Ledger(folder).has_written_in, (PICTURES, MASKS))]

    def write(
        self,
        sources: Sequence[Source],
        predict: Callable[[Sequence[Source], Recall], Iterable[Result]],
        method: str,
    ) -> Summary:
        """`method` stands for the model and its settings: a stopped run's must be the same."""
        names = [
            MASKS if self.trained.task.writes_masks else RESULTS_FILE,
            *[PICTURES] * self.pictures,
            *self._tables,
        ]
        summary = Summary([self.folder / name for name in names], unused=self.unused)
        summary.annotations = self.identities.annotations
        summary.matched = sum("id" in record for record in self.identities.known.values())
        scratch = self.folder / UNFINISHED
        with writing_to(self.folder):
            self._require_free(Ledger(self.folder), names, sources)
            scratch.mkdir(parents=True, exist_ok=True)
            with locked(scratch, f"{self.folder}: another prediction is writing there", wait=0):
                self._ledger = Ledger(self.folder)
                ids = (list(self.identities.category_ids), repr(self.identities.unused_ids))
                job = (method, self.pictures, self.threshold, ids, self.with_tables)
                self._journal = Journal(self._ledger, job)
                self._go_on(sources, predict, summary)
            shutil.rmtree(scratch, ignore_errors=True)
        return summary

    @property
    def _tables(self) -> list[str]:
        task = self.trained.task
        names = [*[OBJECTS_FILE] * task.has_threshold, task.tally_file, RANKING_FILE]
        return names * self.with_tables

    def _require_free(self, ledger: Ledger, names: list[str], sources: Sequence[Source]) -> None:
        for name in (*names, INDEX_FILE):
            path = self.folder / name
            if name not in (MASKS, PICTURES):
                ledger.require_replaceable(name)
            elif not ledger.has_written_in(name) and (not path.is_dir() or any(path.iterdir())):
                ledger.require_replaceable(name)  # a data set has a masks/ too
            real = path.resolve()
            if any(s.path and s.path.resolve().is_relative_to(real) for s in sources):
                raise UserError(f"{path}: holds an input, which could be lost. Pass another --out")
        for source in sources:
            for frame in (
                range(source.count())
                if source.pages > 1 or (source.is_video and self.trained.task.writes_masks)
                else [None]
            ):
                for name in self._files_of(source, frame).values():
                    ledger.require_replaceable(name)

    def _files_of(self, source: Source, frame: int | None) -> dict[str, str]:
        stem = source.stem if frame is None else f"{source.stem}/{frame:06}"
        files = {"mask": f"{MASKS}/{stem}.png"} if self.trained.task.writes_masks else {}
        if self.pictures:
            files["picture"] = (
                f"{PICTURES}/{f'{source.stem}.mp4' if source.is_video else f'{stem}.jpg'}"
            )
        return files

    def _go_on(
        self, sources: Sequence[Source], predict: Callable[..., Iterable[Result]], summary: Summary
    ) -> None:
        journal, known = self._journal, self.identities.known
        keys = {s: journal.key_of(s, s.path and known.get(s.path)) for s in sources}
        journal.take_up(keys.values())
        summary.taken_up = len(journal.entries)
        for source, entry in zip(sources, journal.entries, strict=False):
            for _ in entry.images:
                self.identities.image(source.path, source.name)  # uses up the ids that they took

        def recall(source: Source, frame: int) -> Prediction | None:
            key, kind = keys[source], self.trained.task.prediction
            return journal.recall(key, frame, kind, self.trained.classes) if key else None

        try:
            results = predict(sources[summary.taken_up :], recall)
            for source, group in groupby(results, lambda result: result.source):
                journal.add(keys[source], *self._write_source(source, keys[source], group))
        finally:
            if journal.entries:  # or else an earlier prediction's results are worth more
                self._write_results(summary, is_finished=len(journal.entries) == len(sources))

    def _write_source(
        self, source: Source, key: str | None, results: Iterable[Result]
    ) -> tuple[list[dict[str, Any]], list[str]]:
        images, errors = [], []
        with ExitStack() as held:
            video = None
            for result in results:
                if result.image is None or result.prediction is None:
                    errors.append(str(result.error))
                    continue
                if key and result.frame is not None:
                    self._journal.keep(key, result.frame, result.prediction)
                height, width = result.image.shape[:2]
                frame = {} if result.frame is None else {"frame": result.frame}
                image = {
                    **self.identities.image(source.path, source.name),
                    **frame,
                    "width": width,
                    "height": height,
                }
                image |= self._files_of(source, result.frame)
                if isinstance(result.prediction, Segmentation):
                    with self._ledger.writing(image["mask"]) as path:
                        write_mask(path, result.prediction.labels, self.trained.metainfo)
                else:
                    origin = {"image_id": image["id"], "file_name": image["file_name"], **frame}
                    rows = result.prediction.rows(self.identities.category_ids)
                    self._journal.add_rows(origin | row for row in rows)
                if self.pictures and result.moment is None:
                    with self._ledger.writing(image["picture"]) as path:
                        result.draw().save(path, quality=92, subsampling=0)
                elif self.pictures and result.moment is not None:
                    if video is None:
                        path = held.enter_context(self._ledger.writing(image["picture"]))
                        video = held.enter_context(closing(VideoWriter(path)))
                    video.write(result.draw(), result.moment)
                image["source"] = source.path and str(source.path)
                images.append(image | self._figures(result, result.prediction))
                if not source.has_frames:
                    break  # asking for more would first predict the next source
        return images, errors

    def _figures(self, result: Result, found: Prediction) -> dict[str, Any]:
        """What the journal keeps of an image, beyond its row in the index."""
        is_labelled = result.source.path in self.identities.known
        doubt = None if is_labelled else self.trained.task.judge.uncertainty(found)
        seconds = result.moment and round(float(result.moment.start), 3)
        tally = found.tally() if self.with_tables else None
        return dict(zip(_FIGURES, (doubt, seconds, tally), strict=True))

    def _write_tables(
        self, images: list[dict[str, Any]], summary: Summary, names: dict[int, str]
    ) -> None:
        if self.trained.task.has_threshold:
            with self._ledger.writing(OBJECTS_FILE) as path:
                write_objects(path, self.folder / RESULTS_FILE, names, self.threshold)
        with self._ledger.writing(self.trained.task.tally_file) as path:
            write_tallies(path, images, self.trained.classes)
        with self._ledger.writing(RANKING_FILE) as path:
            write_ranking(path, summary.to_label)

    def _write_results(self, summary: Summary, is_finished: bool) -> None:
        images = [image for entry in self._journal.entries for image in entry.images]
        summary.images = [{k: v for k, v in x.items() if k not in _FIGURES} for x in images]
        summary.to_label = ranking(images)
        summary.errors = [error for entry in self._journal.entries for error in entry.errors]
        if not self.trained.task.writes_masks:
            with self._ledger.writing(RESULTS_FILE) as path:
                self._journal.copy_rows(path)
        index: dict[str, Any] = {"made_by": MARK, "checkpoint": self.trained.checkpoint}
        index |= {"task": self.trained.task.name, "finished": is_finished}
        if self.trained.task.has_threshold:
            index["threshold"] = self.threshold
        names = dict(zip(self.identities.category_ids, self.trained.classes, strict=True))
        if self.with_tables:
            self._write_tables(images, summary, names)
        index["categories"] = [{"id": number, "name": name} for number, name in names.items()]
        index |= {"images": summary.images, "errors": summary.errors, "files": self._ledger.files()}
        index["to_label"] = summary.to_label
        index["unused"] = [{"path": str(path), "reason": reason} for path, reason in self.unused]
        with self._ledger.writing(INDEX_FILE) as path:
            path.write_text(json.dumps(index, indent=1))
