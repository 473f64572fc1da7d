"""Predicts with a trained model, whatever its task."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from cmt_dense import __version__
from cmt_dense.compat.ops.missing import MissingOperatorError
from cmt_dense.data.predictions import Prediction
from cmt_dense.data.problems import printable
from cmt_dense.errors import UserError
from cmt_dense.failures import explain
from cmt_dense.flags.shared import ModelOptions
from cmt_dense.inference.sources import Input, Source, list_sources
from cmt_dense.inference.tiles import Tiling
from cmt_dense.inference.trained import TrainedModel
from cmt_dense.inference.writers.journal import digest_of
from cmt_dense.inference.writers.outputs import Outputs, Recall, Result, Summary
from cmt_dense.models.backbone import fuse_backbones
from cmt_dense.runs.checkpoint_info import USUAL_THRESHOLD

_MUCH_LARGER = 3  # on a side, than the typical training image


class Predictor:
    """Takes paths of images, folders and videos, RGB arrays and Pillow images.

    Args:
        work_dir: A work directory, a checkpoint in one, or a config that `checkpoint` fits.
        tile: True, a side or (width, height), in the image's pixels. True takes the size of the
            typical training image.
        overlap: The least share of a tile's side that its neighbour sees too.
        scale: Resizes tiles. By default, as training resized its typical image.
        threshold: The least score of an object in a picture. By default, the best on validation.
        device: By default, CUDA if there is one.
    """

    def __init__(
        self,
        work_dir: str | Path,
        checkpoint: str | Path | None = None,
        *,
        tile: bool | int | Sequence[int] = False,
        overlap: float = 0.25,
        scale: float | None = None,
        threshold: float | None = None,
        device: str | None = None,
        image_size: Sequence[int] | None = None,
        max_objects: int | None = None,
        cfg_options: Mapping[str, Any] | None = None,
    ) -> None:
        if threshold is not None and not 0 <= threshold <= 1:
            raise UserError(f"--threshold {threshold}: must be from 0 to 1")
        if scale is not None and not tile:
            raise UserError("--scale resizes tiles, so it needs --tile. Or pass --image-size")
        options = ModelOptions(
            checkpoint=checkpoint,
            image_size=image_size,
            max_objects=max_objects,
            cfg_options=cfg_options,
        )
        self.trained = trained = TrainedModel(work_dir, options, device)
        fuse_backbones(trained.model)
        self.task, self.classes = trained.task.name, trained.classes
        self.validated_threshold = trained.validated_threshold
        choices = (threshold, self.validated_threshold, USUAL_THRESHOLD)
        self.threshold = next(choice for choice in choices if choice is not None)
        self.tiling = None
        if tile:
            sides = (tile, tile) if isinstance(tile, int) else (tile[0], tile[-1])
            self.tiling = Tiling.for_model(trained, None if tile is True else sides, scale, overlap)
        self._has_advised_tiles = False

    def __call__(self, image: Input) -> Prediction:
        """For one image. Unlike `predict`, it raises if that cannot be read."""
        source, *others = list_sources([image])
        if others or source.is_video:
            raise UserError("this takes one image. For several, or a video, use Predictor.predict")
        return self._predict(next(source.frames()), source.name)

    def predict(self, *inputs: Input | Iterable[Input], progress: bool = True) -> Iterator[Result]:
        """A result for each image and frame, as it is ready. What cannot be read has an `error`."""
        return self._results(list_sources(inputs), None, progress)

    def save(
        self,
        *inputs: Input | Iterable[Input],
        out: str | Path,
        pictures: bool = True,
        data: str | Path | None = None,
        progress: bool = True,
    ) -> Summary:
        """Writes what `cmt-dense predict` does. Results take their ids from `data` or the run's."""
        sources = list_sources(inputs, Outputs.earlier_folders(Path(out)))
        trained, files = self.trained, [s.path for s in sources if s.path and not s.is_video]
        folder = Path(data) if data else None
        identities = trained.task.identify(trained.setup, trained.classes, files, folder)
        sources = [replace(s, labelled=identities.labelled_size(s.path)) for s in sources]
        outputs = Outputs(Path(out), self.trained, identities, pictures, self.threshold)
        return outputs.write(sources, partial(self._results, progress=progress), self._method())

    def _method(self) -> str:
        trained, weights = self.trained, hashlib.sha256()
        for tensor in (*trained.model.parameters(), *trained.model.buffers()):
            weights.update(tensor.detach().flatten().cpu().view(torch.uint8).numpy())
        settings = (trained.cfg.model, trained.test_steps(), self.tiling, trained.metainfo)
        return digest_of(__version__, weights.hexdigest(), *settings)

    def _results(
        self, sources: Sequence[Source], recall: Recall | None, progress: bool
    ) -> Iterator[Result]:
        total = sum(source.count() for source in sources)
        bar = tqdm(
            desc="Predicting", total=total, unit="image", disable=not progress, file=sys.stderr
        )
        with bar:
            for source in sources:
                frames = enumerate(source.frames())
                while True:
                    try:
                        number, image = next(frames)
                        work = partial(self._predict, image, source.name)
                        prediction = recall(source, number, work) if recall else work()
                    except StopIteration:
                        break
                    except MissingOperatorError:  # which every image would meet
                        raise
                    except UserError as error:
                        bar.write(f"Skipped {printable(str(error))}", sys.stderr)
                        bar.update()
                        yield Result(source, error=str(error))
                        break
                    bar.update()
                    yield Result(source, number if source.is_video else None, image, prediction)

    def _predict(self, image: np.ndarray, name: str) -> Prediction:
        try:
            return self._run(image, name)
        except (RuntimeError, MemoryError) as error:
            if (cause := explain(error)) is None:
                raise
            raise UserError(f"{name}: {cause}") from error

    def _run(self, image: np.ndarray, name: str) -> Prediction:
        trained, tiling = self.trained, self.tiling
        if tiling is None:
            self._advise_tiles(image, name)
        found = tiling.predict(trained, image) if tiling else trained.predict(image)
        return replace(found, threshold=self.threshold) if trained.task.has_threshold else found

    def _advise_tiles(self, image: np.ndarray, name: str) -> None:
        typical, (height, width) = self.trained.setup.record.typical_image, image.shape[:2]
        if typical is None or self._has_advised_tiles:
            return
        if max(width, height) >= _MUCH_LARGER * max(typical):
            self._has_advised_tiles = True
            tqdm.write(
                f"{printable(name)} is {width} by {height}, and is shrunk to fit a model trained "
                f"on {typical[0]} by {typical[1]}. If it shows more, and not the same in more "
                "detail, pass --tile",
                sys.stderr,
            )
