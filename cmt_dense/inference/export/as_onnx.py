"""Traces a trained model to ONNX, checks the file against PyTorch, and quantises it."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from traceback import walk_tb
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np
import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_static

from cmt_dense.data.mm.load_image import image_of
from cmt_dense.errors import UserError, first_line
from cmt_dense.files import OutputFolder
from cmt_dense.inference.export import Agreement
from cmt_dense.inference.export.families import describe_part
from cmt_dense.inference.export.graphs import INPUTS, PROBES, WholeModel, as_loaded, flattened
from cmt_dense.inference.export.operators import trace
from cmt_dense.inference.model import Inputs, TrainedModel
from cmt_dense.inference.onnx_model import NO_RESIZE_KEY, open_session
from cmt_dense.inference.sources import list_sources
from cmt_dense.media.header import Size
from cmt_dense.media.pixels import PixelRule
from cmt_dense.models.backbone import CMT
from cmt_dense.options.commands import ExportOptions
from cmt_dense.options.declaring import StrPath
from cmt_dense.postprocessing import Arrays
from cmt_dense.runs.card import card_of
from cmt_dense.runs.run import Run
from cmt_dense.tasks.building import quietly

_CHECKED_SIZES = ((640, 480), (333, 517), (224, 96))  # none of them is the traced one
_TRACED_SIZE = (250, 190)
_PHOTOS = 16


def compare(
    path: Path, trained: TrainedModel, images: Sequence[np.ndarray], resize: bool
) -> Agreement:
    run = with_probes(path, PROBES)
    rule = trained.setup.record.pixels
    grey_levels = []
    feature_errors = []
    counts = []
    for image in images:
        found = run({"image": rule.restored(image)})
        batch = trained.prepare(image, None if resize else (1.0, 1.0))
        theirs = batch["inputs"][0].float()
        ours = as_loaded(torch.from_numpy(found["resized"][0]), rule)
        grey_levels.append((theirs - ours).abs().mean().item())
        # From the same pixels on, the two must agree closely.
        sample, error = in_pytorch(trained, batch | {"inputs": [ours]}, found["features"])
        feature_errors.append(error)
        counts.append(trained.task.agreement(found, sample))
    sizes = [(image.shape[1], image.shape[0]) for image in images]
    agreed, compared = map(int, np.sum(counts, axis=0))
    errors = float(np.max(grey_levels)), float(np.max(feature_errors))
    return Agreement(sizes, *errors, agreed, compared, trained.task.unit)


def with_probes(path: Path, probes: Iterable[str]) -> Callable[[Arrays], Arrays]:
    model = onnx.load(path, format="protobuf")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in probes)
    session = open_session(model.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def in_pytorch(trained: TrainedModel, batch: Inputs, features: np.ndarray) -> tuple[Any, float]:
    """Returns PyTorch's prediction for one image, and the relative error of `features`."""
    with torch.no_grad():
        prepared = trained.model.data_preprocessor(batch)
        own = flattened(trained.model.extract_feat(prepared["inputs"])).numpy()
        (sample,) = trained.model(**prepared, mode="predict")
    return sample, float(np.linalg.norm(own - features) / np.linalg.norm(own))


def quantized(
    model: onnx.ModelProto, inputs: Iterable[Mapping[str, np.ndarray]]
) -> onnx.ModelProto:
    """Returns the model in int8, with each layer's range calibrated on `inputs`."""
    with TemporaryDirectory() as folder, quietly(logging.WARNING):
        source = Path(folder, "float.onnx")
        target = Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantize_static(
            source,
            target,
            SimpleNamespace(get_next=partial(next, iter(inputs), None)),
            op_types_to_quantize=["Conv", "MatMul"],
            nodes_to_quantize=[node.name for node in model.graph.node if _gains(node)],
            per_channel=True,
            reduce_range=True,  # or the sums would saturate on a CPU without VNNI
            activation_type=QuantType.QUInt8,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        return onnx.load(target)


def _gains(node: onnx.NodeProto) -> bool:
    if node.op_type == "MatMul":
        return bool(re.search("/lmhsa/(q|k|v|proj)/", node.name))
    is_dense = all(field.i == 1 for field in node.attribute if field.name == "group")
    return node.op_type == "Conv" and is_dense and "/stem/" not in node.name


def write_onnx(options: ExportOptions) -> Agreement:
    """Returns how the float32 model agrees with PyTorch."""
    resize = options.resize
    int8 = options.int8
    if options.image_size is not None and not resize:
        raise UserError("--image-size and --no-resize contradict each other")
    trained = model_to_trace(options)
    if not resize:
        trained.task.require_any_size("--no-resize")
    whole = WholeModel(trained, resize)
    rule = trained.setup.record.pixels
    photos = typical_photos(trained, options.images)
    if int8 and not photos:
        raise UserError("--int8 needs typical images, and the run's are gone. Pass --images DIR")
    example, *checked = at_sizes(photos, (_TRACED_SIZE, *_CHECKED_SIZES), rule)
    with partial_file(Path(options.out)) as partial:
        outputs = dict(trained.task.outputs)
        is_standard = options.standard_ops
        with explaining_trace(trained):
            model = trace(
                whole,
                torch.from_numpy(rule.restored(example)),
                INPUTS,
                {**outputs, **PROBES},
                is_standard,
            )
        finish(model, len(outputs), trained, **({} if resize else {NO_RESIZE_KEY: "true"}))
        partial.write_bytes(model.SerializeToString())
        agreement = _checked(partial, trained, checked, resize)
        if int8:
            model = quantized(model, ({"image": rule.restored(photo)} for photo in photos))
            partial.write_bytes(model.SerializeToString())
            error = compare(partial, trained, checked, resize).feature_error
            agreement = replace(agreement, int8_error=error)
            require_holds(agreement, trained)
        return agreement


def model_to_trace(options: ExportOptions) -> TrainedModel:
    """Loads the model, and leaves its backbone unfused.

    Runtimes are no faster on a fused one. And the IRFFN's channels can differ a thousandfold before
    its second norm, so a projection that had absorbed that norm would not fit into 8 bits.
    """
    return TrainedModel(Run.open(options.model, options.checkpoint), options, "cpu")


def at_sizes(
    photos: Sequence[np.ndarray], sizes: Iterable[Size], rule: PixelRule
) -> list[np.ndarray]:
    """Returns an image of each size: a resized photo, or a random one if there are no photos."""
    shape = (4, 12, 12, rule.file_bands)
    blotches = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    images = photos or [rule.apply(each, "a made-up image") for each in blotches]
    return [cv2.resize(image, size) for image, size in zip(cycle(images), sizes)]


def partial_file(out: Path) -> AbstractContextManager[Path]:
    """Yields a file that takes the place of `out`, unless the block raises."""
    return OutputFolder(out.parent).writing(out.name)


@contextmanager
def explaining_trace(trained: TrainedModel) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, AssertionError) as error:
        reason = re.split(r" +(Please feel free|\[Caused by)", first_line(error))[0][:300]
        text = f"ONNX export cannot take its {_blamed(trained, error)}: {reason}"
        raise UserError(f"{trained.cfg.filename}: {text}") from error


def _blamed(trained: TrainedModel, error: Exception | None = None) -> str:
    """Describes the part that `error` names or came from, or else all that may be at fault."""
    model = trained.model
    parts = {
        name: part for name, part in model.named_children() if re.search("bone|neck|head", name)
    }
    frames = walk_tb(error.__traceback__) if error else ()
    running = {type(frame.f_locals.get("self")) for frame, _ in frames}
    named = [
        name
        for name, part in parts.items()
        if type(part) in running or re.search(rf"[/:]{name}\b", str(error))
    ]
    # CMT itself always exports, and an auxiliary head does not predict.
    others = [name for name in parts if name not in ("backbone", "auxiliary_head")]
    others = others if isinstance(model.backbone, CMT) else ["backbone", *others]
    return " or ".join(describe_part(model, name) for name in named[-1:] or others)


def finish(model: onnx.ModelProto, outputs: int, trained: TrainedModel, **facts: str) -> None:
    """Removes the probes, which follow the real outputs, and adds the model's metadata."""
    del model.graph.output[outputs:]
    card = card_of(trained.exported_facts(), trained.threshold)
    onnx.helper.set_model_props(model, card | facts)


def _checked(
    path: Path, trained: TrainedModel, images: list[np.ndarray], resize: bool
) -> Agreement:
    try:
        agreement = compare(path, trained, images, resize)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        reason = f"does not run at every size ({str(error)[:300]})"
        raise _failure(trained, reason, error) from error
    require_holds(agreement, trained)
    return agreement


def require_holds(agreement: Agreement, trained: TrainedModel) -> None:
    if not agreement.holds:
        raise _failure(trained, f"differs from PyTorch {agreement}")


def _failure(trained: TrainedModel, reason: str, error: Exception | None = None) -> UserError:
    return UserError(
        f"{trained.cfg.filename}: nothing was written, since the exported model {reason}. "
        f"The likely cause is its {_blamed(trained, error)}"
    )


def typical_photos(trained: TrainedModel, folder: StrPath | None) -> list[np.ndarray]:
    """Returns evenly spaced images from `folder`, or else from the training set.

    Val images are not the default, since calibrating on them would flatter the val score.
    """
    rule = trained.setup.record.pixels
    (width, height) = trained.setup.record.tile or (0, 0)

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
