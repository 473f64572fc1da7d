"""Writes the results of a camera or a stream as they come."""

import json
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from itertools import chain, count
from pathlib import Path
from typing import Any

from cmt_dense.console import say
from cmt_dense.errors import UserError
from cmt_dense.files import write_atomically, writing_to
from cmt_dense.inference.base import Model
from cmt_dense.inference.outputs import (
    INDEX_FILE,
    OBJECTS_FILE,
    OUTPUTS,
    Result,
    Summary,
    object_cells,
    object_columns,
    tally_cells,
    tally_columns,
)
from cmt_dense.inference.sources import Source
from cmt_dense.inference.tracking import TRACK_COLUMNS, TRACKS_FILE, TrackWriter
from cmt_dense.media.video import VideoWriter
from cmt_dense.viz.tables import csv_file

_RESULTS_FILE = "predictions.jsonl"
_PICTURES_FILE = "pictures.mp4"
_BOXES_FILE = "tracks.txt"
_SECONDS_BETWEEN_LINES = 30


class Recording:
    """One run on a live source. That cannot be repeated, so each gets a new folder."""

    def __init__(
        self, source: Source, trained: Model, category_ids: Sequence[int], threshold: float
    ) -> None:
        self._source = source
        self._trained = trained
        self._ids = category_ids
        self._names = dict(zip(category_ids, trained.classes, strict=True))
        self._threshold = threshold
        self._summary = Summary()

    def write(
        self, results: Iterable[Result], out: Path, pictures: bool, with_tables: bool, is_loud: bool
    ) -> Summary:
        summary = self._summary
        results = iter(results)
        # No folder is made for a source that cannot be opened.
        if (first := next(results, None)) is None or first.error:
            raise UserError(first.error if first else f"{self._source.name}: gave no frame")
        with writing_to(out), ExitStack() as held:
            self._folder = _new_folder(out, self._source.stem)
            summary.written.append(self._folder)
            self._write_index(is_finished=False)
            held.push(lambda error, *_: self._write_index(is_finished=error is None))
            self._open(held, pictures, with_tables)
            if is_loud:
                say(f"Writing to {self._folder}. Ctrl-C ends it")
            said_at = time.monotonic()
            for result in chain([first], results):
                self._add(result)
                if time.monotonic() - said_at >= _SECONDS_BETWEEN_LINES:
                    said_at = time.monotonic()
                    self._write_index(is_finished=False)
                    if is_loud:
                        say(describe_frames(summary))
        return summary

    def _open(self, held: ExitStack, pictures: bool, with_tables: bool) -> None:
        folder = self._folder

        def lines(name: str) -> Any:
            return held.enter_context((folder / name).open("w", 1, "ascii"))

        def table(name: str, columns: Sequence[str]) -> Any:
            return held.enter_context(csv_file(folder / name, columns, is_live=True))

        self._results = lines(_RESULTS_FILE)
        self._video = self._tallies = self._objects = self._tracks = None
        if pictures:
            self._video = held.enter_context(closing(VideoWriter(folder / _PICTURES_FILE, True)))
        if with_tables:
            tallies, *others = OUTPUTS[self._trained.task.prediction].table_names
            self._tallies = table(tallies, tally_columns(self._trained.classes))
            if OBJECTS_FILE in others:
                self._objects = table(OBJECTS_FILE, object_columns(bool(self._source.sequence)))
        if sequence := self._source.sequence:
            rows = table(TRACKS_FILE, TRACK_COLUMNS)
            self._tracks = TrackWriter(sequence, self._names, lines(_BOXES_FILE), rows)
            self._summary.counts = self._tracks.counts
            held.callback(self._tracks.close)

    def _add(self, result: Result) -> None:
        summary = self._summary
        if result.prediction is None or result.moment is None or result.frame is None:
            summary.errors.append(str(result.error))
            return
        summary.frames += 1
        summary.skipped += result.moment.skipped
        seconds = round(result.moment.start, 3)
        # No AP is computed on a stream, and the objects of low scores would fill the disk.
        rows = list(result.prediction.shown().rows(self._ids))
        line = {"frame": result.frame, "seconds": seconds, "skipped": result.moment.skipped}
        now = datetime.now().astimezone().isoformat(timespec="milliseconds")
        self._results.write(json.dumps({**line, "time": now, "predictions": rows}) + "\n")
        origin = {"image_id": summary.frames, "file_name": result.name, **line}
        if self._tallies:
            image = {"id": summary.frames, "tally": result.prediction.tally(), **origin}
            self._tallies(tally_cells(image, self._trained.classes))
        if self._objects:
            for row in rows:
                self._objects(object_cells(origin | row, self._names))
        if self._tracks:
            self._tracks.add(summary.frames, result.frame, seconds, rows)
        if self._video:
            self._video.write(result.draw(), result.moment)

    def _write_index(self, is_finished: bool) -> None:
        summary = self._summary
        assert self._source.stream is not None
        summary.drops = self._source.stream.drops
        index = {
            "made_by": "cmt-dense predict",
            "checkpoint": self._trained.checkpoint,
            "task": self._trained.task.name,
            "source": self._source.name,
            "finished": is_finished,
            "threshold": self._trained.threshold and self._threshold,
            "categories": [{"id": key, "name": name} for key, name in self._names.items()],
            **{key: getattr(summary, key) for key in ("frames", "skipped", "drops", "counts")},
            "errors": summary.errors,
        }
        write_atomically(self._folder / INDEX_FILE, json.dumps(index, indent=1))


def describe_frames(summary: Summary) -> str:
    text = f"{summary.frames:,} frame(s) done, and {summary.skipped:,} skipped to keep up"
    return f"{text}. The source dropped {summary.drops} time(s)" if summary.drops else text


def _new_folder(out: Path, stem: str) -> Path:
    name = f"{stem}_{datetime.now():%Y%m%d-%H%M%S}"
    for ending in chain([""], (f"_{number}" for number in count(2))):
        with suppress(FileExistsError):
            (folder := out / f"{name}{ending}").mkdir(parents=True)
            break
    return folder
