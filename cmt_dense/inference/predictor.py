"""Predicts with a trained model, whatever its task."""

from __future__ import annotations

import sys
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, overload

import numpy as np

from cmt_dense import __version__
from cmt_dense.compat.environment import (
    require_full,
    require_onnx,
    require_torchvision,
    require_working,
)
from cmt_dense.console import LibraryWarnings, StopRequest, progress, warn
from cmt_dense.data.files import Unused
from cmt_dense.data.problems import printable, summarise
from cmt_dense.errors import MissingOperatorError, UserError, explain
from cmt_dense.files import OutputFolder
from cmt_dense.inference.base import Model
from cmt_dense.inference.journal import digest_of
from cmt_dense.inference.outputs import OUTPUTS, Recall, Result, Summary
from cmt_dense.inference.sources import (
    NO_MEDIA,
    Input,
    Source,
    in_sequences,
    is_several,
    list_sources,
)
from cmt_dense.inference.tiling import Tiling
from cmt_dense.inference.tracking import Tracker, require_trackers
from cmt_dense.media.header import Moment
from cmt_dense.media.pixels import PixelRule
from cmt_dense.options.commands import PREDICTION_FORMATS, PredictorOptions
from cmt_dense.options.declaring import StrPath
from cmt_dense.options.values import duration
from cmt_dense.options.wording import worded, wording_errors
from cmt_dense.structures import USUAL_THRESHOLD, Identities, Prediction

_MUCH_LARGER = 3  # times the typical training image's longer side
_SHRUNK = (
    "is {} by {}, and is shrunk to fit a model trained on {} by {}. If it covers a wider scene "
    "than those images, its objects become too small to find: pass --tile"
)
_UNSCALED = "has 8 bits, so the intensity range of the training images is not applied to it"
_SCALED_ALONE = (
    "has 16 bits, and the model records no intensity range. Each such image is scaled by the depth "
    "that its brightest value needs"
)


class Predictor:
    """Runs a trained model on files, folders, videos, streams, bytes, arrays and Pillow images.

    Args:
        work_dir: What `train` or `export` returned, a work directory, a checkpoint in one, a
            .safetensors or .onnx file, or a config that `checkpoint` fits.
        batch_size: The most images, frames or tiles in one pass through the model.
        tile: True, a side or (width, height), in the image's pixels. True takes the size of the
            typical training image. By default, a model that was trained on tiles uses them.
        bands: The bands of each image that the model is to take, counted from 1.
        overlap: The least share of a tile's side that its neighbour sees too.
        scale: Resizes tiles. By default, as training resized its typical image.
        threshold: The least score of an object that is drawn, counted or written as a label. By
            default, the best on validation.
        device: By default, CUDA if there is one.
        compile: Applies torch.compile to each of CMT's blocks. It is meant for a GPU.
        image_size: The size that images are scaled to fit. By default, that of the training.
        max_objects: The most objects that a detector keeps in an image or a tile. By default, all
            that reach the threshold.
        cfg_options: Changes to the config, by dotted key.
        track: Gives objects `track_ids` that last from frame to frame. Images that are passed to
            the predictor itself count as the frames of one video.
    """

    task: str
    classes: tuple[str, ...]
    threshold: float

    def __init__(
        self,
        work_dir: StrPath,
        checkpoint: StrPath | None = None,
        *,
        batch_size: int = 1,
        tile: bool | int | Sequence[int] | None = None,
        bands: Sequence[int] | None = None,
        overlap: float = 0.25,
        scale: float | None = None,
        threshold: float | None = None,
        device: str | None = None,
        compile: bool = False,
        image_size: int | Sequence[int] | None = None,
        max_objects: int | None = None,
        cfg_options: Mapping[str, Any] | None = None,
        track: bool = False,
    ) -> None:
        given = locals()
        options = PredictorOptions(
            **{each.name: given[each.name] for each in fields(PredictorOptions)}
        )
        with wording_errors(work_dir, checkpoint), LibraryWarnings():
            self.trained, self.tiling = _load(work_dir, options)
            if track:
                self.trained.task.require_objects("--track")
                require_trackers()
            self._rule = self.trained.record.pixels
            self._rule = self._rule.picking(options.bands) if options.bands else self._rule
        self.task = self.trained.task.name
        self.classes = self.trained.classes
        self.batch_size = options.batch_size
        self.validated_threshold = self.trained.facts.threshold
        choices = (options.threshold, self.validated_threshold, USUAL_THRESHOLD)
        self.threshold = next(choice for choice in choices if choice is not None)
        self.category_ids = self.trained.task.category_ids(self.trained.record, len(self.classes))
        self._remarked: set[str] = set()
        self._tracker = Tracker(self.threshold) if track else None

    @overload
    def __call__(self, image: Input) -> Prediction: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, image: Sequence[Input] | Iterator[Input]) -> list[Prediction]: ...

    def __call__(self, image: Any) -> Prediction | list[Prediction]:
        """Returns the prediction for one image, or a list of them for a list or a batch.

        Unlike `predict`, it raises if an image cannot be read.
        """
        with wording_errors(image):
            sources = (
                _only_source(x, self._rule) for x in (image if is_several(image) else [image])
            )
            found: list[Prediction] = []
            while batch := list(islice(sources, self.batch_size)):
                found += self._predict([(each.name, next(self._images(each))[0]) for each in batch])
        found = list(map(self._tracker.update, found)) if self._tracker else found
        return found if is_several(image) else found[0]

    def predict(self, *inputs: Input | Iterable[Input], progress: bool = True) -> Iterator[Result]:
        """Yields a result for each image and frame. An unreadable one has an `error`.

        A camera or a stream gives its newest frame each time, for as long as you ask.
        """
        return self._results(self._sources(inputs)[0], None, progress)

    def save(
        self,
        *inputs: Input | Iterable[Input],
        out: StrPath,
        pictures: bool = True,
        data: StrPath | None = None,
        progress: bool = True,
        format: str | None = None,
        max_time: float | str | None = None,
    ) -> Summary:
        """Writes the files of `cmt-dense predict`. Ids come from `data`, or the run's own data.

        A camera or a stream is read until Ctrl-C, SIGTERM or `max_time`.
        """
        with wording_errors(inputs, out, data):
            if format not in (None, *PREDICTION_FORMATS):
                raise UserError(f"--format {format}: must be one of {PREDICTION_FORMATS}")
            sources, unused = self._sources(inputs)
            trained = self.trained
            if format not in (None, "csv") and (self._tracker or sources[0].stream):
                raise UserError(f"--format {format}: takes neither --track nor a stream")
            if sources[0].stream:
                return self._record(
                    sources[0], Path(out), pictures, bool(format), progress, max_time
                )
            if max_time is not None:
                raise UserError("--max-time is for a camera or a stream")
            files = [s.path for s in sources if s.path and not s.is_video]
            identities = self._identities(files, Path(data) if data else None)
            sources = [replace(s, labelled=identities.labelled_size(s.path)) for s in sources]
            output = OutputFolder(out)
            if format not in (None, "csv"):
                require_full(f"--format {format}")
                from cmt_dense.inference.label_sets import write_label_set

                output.require_empty()
                results = self._results(sources, None, progress)
                summary = write_label_set(output, str(format), trained, results)
                return replace(summary, unused=unused)
            outputs = OUTPUTS[trained.task.prediction](
                output,
                trained,
                identities,
                pictures,
                self.threshold,
                unused,
                format == "csv",
                bool(self._tracker),
            )
            method = digest_of(__version__, trained.fingerprint(), self.tiling, self._rule)
            return outputs.write(sources, partial(self._results, has_bar=progress), method)

    def predict_scaled(self, name: str, image: np.ndarray) -> Prediction:
        """Returns the prediction for an image that already has the model's bands, in 8 bits."""
        return self._predict([(name, image)])[0]

    def _record(
        self,
        source: Source,
        out: Path,
        pictures: bool,
        with_tables: bool,
        is_loud: bool,
        max_time: float | str | None,
    ) -> Summary:
        from cmt_dense.inference.live import Recording

        assert source.stream is not None
        if max_time is not None:
            try:
                source.stream.deadline = time.monotonic() + duration(max_time)
            except ValueError as error:
                raise UserError(f"--max-time {max_time}: {error}") from None
        recording = Recording(source, self.trained, self.category_ids, self.threshold)
        request = StopRequest()
        with (
            request.listening(),
            request.at_once(source.stream.stop),
            closing(self._results([source], None, has_bar=False)) as results,
        ):
            return recording.write(results, out, pictures, with_tables, is_loud)

    def _identities(self, files: Sequence[Path], data: Path | None) -> Identities:
        trained = self.trained
        if trained.facts.is_exported and data is None:  # such a file names no data
            return Identities(self.category_ids)
        require_full("--data")
        from cmt_dense.inference.model import identify

        return identify(trained, files, data)

    def _sources(self, inputs: Iterable[Any]) -> tuple[list[Source], list[Unused]]:
        unused: list[Unused] = []
        sources = list_sources(inputs, self._rule, unused)
        if missed := [each.problem for each in unused if each.reason != NO_MEDIA]:
            warn(summarise(missed))
        return in_sequences(sources) if self._tracker else sources, unused

    def _images(self, source: Source) -> Iterator[tuple[np.ndarray, Moment | None]]:
        """Yields each frame of a source in 8 bits and with the model's bands, and its time."""
        for pixels, moment in source.frames():
            image = self._rule.apply(pixels, source.file or source.name)
            if (pixels.dtype != np.uint8) != bool(self._rule.ranges):
                self._remark(source.name, _UNSCALED if self._rule.ranges else _SCALED_ALONE)
            yield image, moment

    def _remark(self, name: str, text: str, *values: object) -> None:
        if text not in self._remarked:
            self._remarked.add(text)
            warn(f"{printable(name)} {text.format(*values)}")

    def _frames(
        self, sources: Sequence[Source], recall: Recall | None, failed: set[Source]
    ) -> Generator[Result, None, None]:
        """Yields a result for each image and frame, with a stopped run's prediction if any."""
        for source in sources:
            try:
                number = -1
                for image, moment in self._images(source):
                    if source in failed:
                        break
                    number += 1 + (moment.skipped if moment else 0)
                    frame = number if source.has_frames else None
                    known = recall(source, number) if recall and source.has_frames else None
                    yield Result(source, frame, image, known, moment=moment)
            except UserError as error:
                yield Result(source, error=worded(str(error)))

    def _results(
        self, sources: Sequence[Source], recall: Recall | None, has_bar: bool
    ) -> Generator[Result, None, None]:
        total = sum(source.count() for source in sources)
        failed = set[Source]()
        frames = self._frames(sources, recall, failed)
        is_live = any(source.stream for source in sources)  # a batch would keep frames waiting
        sequence = None
        with (
            progress("Predicting", total, "image", disable=is_live or not has_bar) as bar,
            closing(frames),
        ):
            while batch := list(islice(frames, 1 if is_live else self.batch_size)):
                for result in self._completed(batch):
                    if result.source in failed:  # a video ends at its first error
                        continue
                    if result.error is not None:
                        failed.add(result.source)
                        if not is_live:
                            bar.write(f"Skipped {printable(result.error)}", sys.stderr)
                    elif self._tracker:
                        if result.source.sequence != sequence:
                            sequence, tracker = result.source.sequence, Tracker(self.threshold)
                        result = replace(result, prediction=tracker.update(result.prediction))
                    bar.update()
                    yield result

    def _completed(self, batch: list[Result]) -> list[Result]:
        """Returns the batch with a prediction or an error filled in for each result."""
        due = {r: (r.name, r.image) for r in batch if r.image is not None and r.prediction is None}
        try:
            found = dict(zip(due, self._predict(list(due.values())), strict=True))
        except MissingOperatorError:  # every other image would fail in the same way
            raise
        except UserError as error:
            if len(batch) > 1:
                return [self._completed([each])[0] for each in batch]
            return [Result(batch[0].source, error=worded(str(error)))]
        return [replace(each, prediction=found.get(each, each.prediction)) for each in batch]

    def _predict(self, named: Sequence[tuple[str, np.ndarray]]) -> list[Prediction]:
        trained = self.trained
        images = [image for _, image in named]
        try:
            if self.tiling:
                tiled = partial(self.tiling.predict, trained.task, trained.predict)
                found = [tiled(image, self.batch_size) for image in images]
            else:
                for name, image in named:
                    self._advise_tiles(image, name)
                found = trained.predict(images)
        except (RuntimeError, MemoryError) as error:
            if (cause := explain(error)) is None:
                raise
            raise UserError(f"{', '.join(name for name, _ in named)}: {cause}") from error
        return [each.at_threshold(self.threshold) for each in found]

    def _advise_tiles(self, image: np.ndarray, name: str) -> None:
        typical = self.trained.record.typical_image
        (height, width) = image.shape[:2]
        if typical is not None and max(width, height) >= _MUCH_LARGER * max(typical):
            self._remark(name, _SHRUNK, width, height, *typical)


def _load(source: StrPath, options: PredictorOptions) -> tuple[Model, Tiling | None]:
    tile: Any = options.tile
    if options.threshold is not None and not 0 <= options.threshold <= 1:
        raise UserError(f"--threshold {options.threshold}: must be from 0 to 1")
    if not 0 <= options.overlap <= 0.5:
        raise UserError(f"--overlap {options.overlap}: must be from 0 to 0.5")
    if isinstance(tile, list) and len(tile) > 2:
        raise UserError("--tile takes a side, or a width and a height")
    path = Path(source).expanduser()
    if path.suffix.lower() != ".onnx":
        require_full(f"{path}: is no ONNX file, so it")
        require_working()
        require_torchvision()
        from cmt_dense.inference.model import load_for_prediction

        return load_for_prediction(source, options)
    require_onnx(str(path))
    from cmt_dense.inference.onnx_model import OnnxModel

    file = OnnxModel(path, options)
    size = file.record.tile if tile is None else None
    return file, Tiling(size, (1, 1), options.overlap) if size else None


def _only_source(image: Input, rule: PixelRule) -> Source:
    source, *others = list_sources([image], rule)
    if others or source.has_frames:
        raise UserError(
            "this takes images. For a folder, a video, a stack of pages, a stream or a camera, "
            "use Predictor.predict"
        )
    return source
