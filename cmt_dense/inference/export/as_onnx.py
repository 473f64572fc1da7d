"""Traces a trained model, and puts the file in place once it has passed its check."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
import torch

from cmt_dense.data.datasets.load_image import image_of
from cmt_dense.data.media.header import Size
from cmt_dense.data.media.pixels import PixelRule
from cmt_dense.errors import UserError
from cmt_dense.failures import first_line
from cmt_dense.flags.commands import ExportOptions
from cmt_dense.flags.declaring import StrPath
from cmt_dense.inference.export.agreement import Agreement
from cmt_dense.inference.export.checking import compare
from cmt_dense.inference.export.graphs import INPUTS, PROBES, WholeModel
from cmt_dense.inference.export.operators import trace
from cmt_dense.inference.export.quantizing import quantized
from cmt_dense.inference.sources import list_sources
from cmt_dense.inference.trained import TrainedModel
from cmt_dense.models.backbone import fuse_backbones
from cmt_dense.writing import replacing, writing_to

_CHECKED_SIZES = ((640, 480), (333, 517), (224, 96))  # none of them is the traced one
_TRACED_SIZE = (250, 190)
_PHOTOS = 16


def write_onnx(options: ExportOptions) -> Agreement:
    """Returns how the float32 model agrees with PyTorch."""
    resize, int8 = options.resize, options.int8
    if options.image_size is not None and not resize:
        raise UserError("--image-size and --no-resize contradict each other")
    trained, fused = stock_and_fused(options)
    if not (resize or trained.task.is_dense):
        raise UserError("--no-resize: a classifier needs its resize and crop")
    whole, rule = WholeModel(fused, resize), trained.setup.record.pixels
    photos = typical_photos(trained, options.images)
    if int8 and not photos:
        raise UserError("--int8 needs typical images, and the run's are gone. Pass --images DIR")
    example, *checked = at_sizes(photos, (_TRACED_SIZE, *_CHECKED_SIZES), rule)
    with partial_file(Path(options.out)) as partial:
        outputs, is_standard = dict(trained.task.outputs), options.standard_ops
        with explaining_trace(trained):
            model = trace(
                whole,
                torch.from_numpy(rule.restored(example)),
                INPUTS,
                {**outputs, **PROBES},
                is_standard,
            )
        finish(model, len(outputs), trained)
        partial.write_bytes(model.SerializeToString())
        agreement = _checked(partial, trained, checked, resize)
        if int8:
            model = quantized(model, ({"image": rule.restored(photo)} for photo in photos))
            partial.write_bytes(model.SerializeToString())
            error = compare(partial, trained, checked, resize).feature_error
            agreement = replace(agreement, int8_error=error)
            require_holds(agreement, trained)
        return agreement


def stock_and_fused(options: ExportOptions) -> tuple[TrainedModel, TrainedModel]:
    """The one to check against, and the one to trace."""
    trained, fused = (TrainedModel(options.model, options, "cpu") for _ in range(2))
    fuse_backbones(fused.model)
    return trained, fused


def at_sizes(
    photos: Sequence[np.ndarray], sizes: Iterable[Size], rule: PixelRule
) -> list[np.ndarray]:
    """An image of each size, made up if there are no photos."""
    shape = (4, 12, 12, rule.file_bands)
    blotches = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    images = photos or [rule.apply(each, "a made-up image") for each in blotches]
    return [cv2.resize(image, size) for image, size in zip(cycle(images), sizes)]


@contextmanager
def partial_file(out: Path) -> Iterator[Path]:
    """It takes the place of `out` if nothing is raised."""
    with writing_to(f"--out {out}"):
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as partial:
            partial.touch()
            yield partial


@contextmanager
def explaining_trace(trained: TrainedModel) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError) as error:
        reason = first_line(error)[:300]
        raise UserError(f"{trained.cfg.filename}: cannot be exported ({reason})") from error


def finish(model: onnx.ModelProto, outputs: int, trained: TrainedModel, **facts: str) -> None:
    """Hides the probes, which follow the outputs, and describes the model."""
    del model.graph.output[outputs:]
    card = trained.card().to_metadata(trained.task.has_threshold)
    onnx.helper.set_model_props(model, card | facts)


def _checked(
    path: Path, trained: TrainedModel, images: list[np.ndarray], resize: bool
) -> Agreement:
    try:
        agreement = compare(path, trained, images, resize)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise _failure(trained, f"does not run at every size ({str(error)[:300]})") from error
    require_holds(agreement, trained)
    return agreement


def require_holds(agreement: Agreement, trained: TrainedModel) -> None:
    if not agreement.holds:
        raise _failure(trained, f"differs from PyTorch {agreement}")


def _failure(trained: TrainedModel, reason: str) -> UserError:
    return UserError(
        f"{trained.cfg.filename}: nothing was written, since the exported model {reason}"
    )


def typical_photos(trained: TrainedModel, folder: StrPath | None) -> list[np.ndarray]:
    """A spread of the training images, so that a score on val owes nothing to the calibration."""
    rule, (width, height) = trained.setup.record.pixels, trained.setup.record.tile or (0, 0)

    def as_trained(image: np.ndarray) -> np.ndarray:
        top, left = np.maximum(0, np.subtract(image.shape[:2], (height, width)) // 2)
        return image[top : top + height, left : left + width].copy() if width else image

    if folder is not None:
        sources = list_sources([folder], rule)
        chosen = (sources[n] for n in _spread(len(sources)))
        return [as_trained(rule.apply(next(each.frames())[0], each.path)) for each in chosen]
    dataset: Any = trained.training_set() or []
    with suppress(UserError, LookupError):
        return [as_trained(image_of(dataset.get_data_info(n))) for n in _spread(len(dataset))]
    return []


def _spread(count: int) -> list[int]:
    return sorted({n * count // _PHOTOS for n in range(_PHOTOS if count else 0)})
