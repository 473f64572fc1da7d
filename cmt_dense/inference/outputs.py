"""Writes predictions into a folder, as they come, so that an interrupted run keeps its work."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from PIL import Image

from cmt_dense.data.mask_file import write_mask
from cmt_dense.data.predictions import Classification, Detections, Prediction, Segmentation
from cmt_dense.engine.atomic import write_atomically
from cmt_dense.errors import UserError
from cmt_dense.inference.identities import Identities
from cmt_dense.inference.sources import Source
from cmt_dense.inference.trained import TrainedModel
from cmt_dense.inference.video import VideoWriter, frame_rate

RESULTS_FILE, INDEX_FILE = "predictions.json", "index.json"
PICTURES, MASKS = "pictures", "masks"
_MARK = "cmt-dense predict"


@dataclass(frozen=True, eq=False)
class Result:
    source: Source
    frame: int | None = None  # of a video, from 0
    image: np.ndarray | None = None  # RGB
    prediction: Prediction | None = None
    error: str | None = None  # why there is no image and no prediction

    @property
    def name(self) -> str:
        return self.source.name

    def draw(self) -> Image.Image:
        if self.prediction is None or self.image is None:
            raise UserError(str(self.error))
        return self.prediction.draw(self.image)


@dataclass
class Summary:
    written: list[Path] = field(default_factory=list)  # files and folders
    images: list[dict[str, Any]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    matched: int = 0  # the images that have their ids from `annotations`
    annotations: Path | None = None


@dataclass
class Outputs:
    folder: Path
    trained: TrainedModel
    identities: Identities
    pictures: bool
    threshold: float

    @staticmethod
    def earlier_folders(folder: Path) -> list[Path]:
        """Those that an earlier prediction wrote, whose images are no inputs."""
        return [folder / PICTURES, folder / MASKS] if _is_ours(folder) else []

    def write(self, sources: Sequence[Source], results: Iterable[Result]) -> Summary:
        is_semantic = self.trained.task == "semantic"
        names = [MASKS if is_semantic else RESULTS_FILE, *[PICTURES] * self.pictures]
        self._require_free([*names, INDEX_FILE], sources)
        summary = Summary(
            [self.folder / name for name in names], [], [], 0, self.identities.annotations
        )
        summary.matched = sum("id" in record for record in self.identities.known.values())
        with _explaining(self.folder), ExitStack() as files:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._write_index(summary)
            files.callback(self._write_index, summary)
            rows = None if is_semantic else files.enter_context(_json_list(summary.written[0]))
            for source, group in groupby(results, lambda result: result.source):
                self._write_source(source, group, rows, summary)
        return summary

    def _require_free(self, names: Sequence[str], sources: Sequence[Source]) -> None:
        """A data set has a masks/ too."""
        for path in (self.folder / name for name in names):
            if path.exists() and not _is_ours(self.folder):
                raise UserError(
                    f"{path}: is there already, and not from predict. Pass another --out"
                )
            if any(s.path and s.path.resolve().is_relative_to(path.resolve()) for s in sources):
                raise UserError(f"{path}: holds an input, which could be lost. Pass another --out")

    def _write_source(
        self, source: Source, results: Iterable[Result], rows: "_Rows | None", summary: Summary
    ) -> None:
        with ExitStack() as files:
            video = None
            for result in results:
                if result.image is None or result.prediction is None:
                    summary.errors.append(str(result.error))
                    continue
                height, width = result.image.shape[:2]
                frame = {} if result.frame is None else {"frame": result.frame}
                image = {**self.identities.image(source), **frame, "width": width, "height": height}
                if isinstance(result.prediction, Segmentation):
                    name = f"{source.stem}/{result.frame:06}" if frame else source.stem
                    image["mask"] = f"{MASKS}/{name}.png"
                    mask = self._place(image["mask"])
                    write_mask(mask, result.prediction.labels, self.trained.metainfo)
                elif rows is not None:
                    origin = {"image_id": image["id"], "file_name": image["file_name"], **frame}
                    rows.extend({**origin, **row} for row in self._rows(result.prediction))
                if self.pictures:
                    image["picture"] = f"{PICTURES}/{source.stem}.{'mp4' if frame else 'jpg'}"
                    path = self._place(image["picture"])
                    if source.path is None or not frame:
                        result.draw().save(path, quality=92, subsampling=0)
                    else:
                        if video is None:
                            video = VideoWriter(path, frame_rate(source.path))
                            files.enter_context(closing(video))
                        video.write(result.draw())
                summary.images.append({**image, "source": source.path and str(source.path)})

    def _rows(self, found: Detections | Classification) -> Iterator[dict[str, Any]]:
        if isinstance(found, Classification):
            top = [
                {"category_id": n, "name": found.classes[n], "score": float(found.scores[n])}
                for n in found.top()
            ]
            yield {**top[0], "top": top}
            return
        assert found.scores is not None
        for n, (left, top, right, bottom) in enumerate(found.boxes.tolist()):
            row: dict[str, Any] = {
                "category_id": self.identities.category_ids[found.labels[n]],
                "bbox": [left, top, right - left, bottom - top],
                "score": float(found.scores[n]),
            }
            if found.patches is not None:
                row["segmentation"] = found.patches[n].to_coco(found.size)
            if found.mask_scores is not None:
                row["mask_score"] = float(found.mask_scores[n])
            yield row

    def _place(self, name: str) -> Path:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def _write_index(self, summary: Summary) -> None:
        pairs = zip(self.identities.category_ids, self.trained.classes, strict=True)
        index = {"made_by": _MARK, "checkpoint": self.trained.checkpoint, "task": self.trained.task}
        threshold = (
            {"threshold": self.threshold} if index["task"] in ("detection", "instance") else {}
        )
        lists = {
            "categories": [{"id": number, "name": name} for number, name in pairs],
            "images": summary.images,
            "errors": summary.errors,
        }
        write_atomically(self.folder / INDEX_FILE, json.dumps(index | threshold | lists, indent=1))


class _Rows:
    def __init__(self, file: TextIO) -> None:
        self._file, self._separator = file, ""

    def extend(self, rows: Iterable[dict[str, Any]]) -> None:
        for row in rows:
            self._file.write(f"{self._separator}\n{json.dumps(row)}")
            self._separator = ","


@contextmanager
def _json_list(path: Path) -> Iterator[_Rows]:
    """A long video's rows would not fit in memory."""
    with path.open("w", encoding="utf-8") as file:
        file.write("[")
        try:
            yield _Rows(file)
        finally:
            file.write("\n]\n")


@contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = error.filename or folder
        raise UserError(f"{place}: cannot be written ({error.strerror or error})") from error


def _is_ours(folder: Path) -> bool:
    try:
        with (folder / INDEX_FILE).open("rb") as file:
            return f'"made_by": "{_MARK}"'.encode() in file.read(100)
    except OSError:
        return False
