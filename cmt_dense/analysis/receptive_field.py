"""Measures the effective receptive field (Luo et al., 2016), and compares it with a ResNet's.

The field says how strongly each input pixel affects one unit at the centre of a map.
"""

import inspect
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.models.backbones import ResNet
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from tqdm import tqdm

from cmt_dense.analysis.sizes import usual_size
from cmt_dense.analysis.subject import (
    RANDOM,
    Subject,
    UntrainedModel,
    is_lone_checkpoint,
    load_subject,
)
from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.data.files import IMAGE_SUFFIXES, files_under
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.media.images import read_image
from cmt_dense.models import CMT
from cmt_dense.models.normalization import PUBLISHED
from cmt_dense.models.variants import STRIDES
from cmt_dense.models.weights import State, describe_mismatch, weights_in
from cmt_dense.tasks.wiring import set_backbone_widths
from cmt_dense.viz.plots import FieldPanel, plot_fields
from cmt_dense.viz.tables import table

Maps = dict[str, Tensor]  # each [1, channels, rows, columns]

SHARES = (0.5, 0.9, 0.99)
_LARGEST_DEFAULT_SIDE = 512  # each field costs a backward pass for each image
_MOST_PIXELS = 2048**2
_COLUMNS = 8

Fields = dict[str, np.ndarray]  # each [height, width], summing to 1


def layer_outputs(model: Any, images: Tensor, attention_heads: bool = False) -> Maps:
    """Runs the model, and returns the output maps of its stages and heads by name.

    The names are like "stage 1", "decode_head", "bbox_head /8" for stride 8, or "stage 2, head 1".
    """
    backbone = getattr(model, "backbone", model)
    seen: dict[str, Any] = {}
    attended: Maps = {}

    def keep(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        seen[name] = output

    def keep_heads(name: str, heads: int, module: nn.Module, inputs: Any) -> None:
        for number, part in enumerate(inputs[0].permute(0, 3, 1, 2).chunk(heads, dim=1), 1):
            attended[f"{name}, head {number}"] = part

    with ExitStack() as hooks:
        hooks.enter_context(backbone.register_forward_hook(partial(keep, "backbone")))
        for number, stage in enumerate(_stages(backbone), 1):
            hooks.enter_context(stage.register_forward_hook(partial(keep, f"stage {number}")))
            if attention_heads and isinstance(backbone, CMT) and stage.blocks:
                lmhsa = stage.blocks[-1].lmhsa
                hook = partial(keep_heads, f"stage {number}", lmhsa.heads)
                hooks.enter_context(lmhsa.proj.register_forward_pre_hook(hook))
        features = model(images) if model is backbone else model.extract_feat(images)
    # For a backbone whose stages we cannot name, use the maps that it returns.
    returned = enumerate(seen.pop("backbone"), 1)
    stages = seen or {f"stage {number}": level for number, level in returned if level.dim() == 4}
    return {**stages, **dict(_head_outputs(model, features)), **attended}


def _stages(backbone: Any) -> list[Any]:
    """Returns the stages of a CMT or a ResNet, and an empty list for any other backbone."""
    if isinstance(backbone, CMT):
        return list(backbone.stages)
    return [getattr(backbone, name) for name in getattr(backbone, "res_layers", ())]


def _head_outputs(model: Any, features: Any) -> Iterator[tuple[str, Tensor]]:
    """Yields the class scores of each head that takes only maps, unlike RoI and query heads."""
    for name, child in model.named_children():
        if not name.endswith("head"):
            continue
        is_list = isinstance(child, nn.ModuleList)
        for index, head in enumerate(child if is_list else [child]):
            if not _reads_only_maps(head):
                continue
            label = f"{name}[{index}]" if is_list else name
            output = head(features)
            if hasattr(head, "prior_generator"):
                for (stride, _), scores in zip(
                    head.prior_generator.strides, output[0], strict=True
                ):
                    yield f"{label} /{stride}", scores
            elif isinstance(output, Tensor):
                yield label, output if output.dim() == 4 else output[..., None, None]


def _reads_only_maps(head: nn.Module) -> bool:
    parameters = inspect.signature(head.forward).parameters.values()
    needed = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    return len(needed) == 1 and needed != ["hidden_states"]  # DETR's reads its queries


def load_resnet(source: str | Path | int, beside: Subject) -> Subject:
    """Loads the ResNet to compare with.

    `source` is a depth, for random weights; a file of ImageNet weights; or a work directory or
    config. The first two get the neck and heads of `beside`, with random weights.
    """
    if str(source).isdecimal():
        if int(str(source)) not in ResNet.arch_settings:
            raise UserError(f"--resnet {source}: the depths are {list(ResNet.arch_settings)}")
        return _under_the_heads_of(beside, int(str(source)))
    source = str(source)
    if not is_lone_checkpoint(source):
        return load_subject(source, device=str(beside.device))
    found = weights_in(read_checkpoint(source), source)
    found = {name.removeprefix("backbone."): tensor for name, tensor in found.items()}
    state = {name: t for name, t in found.items() if name.startswith(("conv1.", "bn1.", "layer"))}
    resnet = _under_the_heads_of(beside, _depth_of(state, source))
    wanted = resnet.backbone.state_dict()
    if mismatch := describe_mismatch(wanted, state):
        raise UserError(f"--resnet {source}: does not fit {resnet.name}: {mismatch}")
    resnet.backbone.load_state_dict(wanted | state)
    resnet.weights = source
    resnet.normalization = PUBLISHED  # ImageNet's statistics, as for CMT
    return resnet


def _depth_of(state: State, source: str) -> int:
    blocks = tuple(
        sum(f"layer{stage}.{block}.conv1.weight" in state for block in range(len(state)))
        for stage in range(1, 5)
    )
    expansion = 4 if "layer1.0.conv3.weight" in state else 1
    for depth, (block, counts) in ResNet.arch_settings.items():
        if (block.expansion, counts) == (expansion, blocks):
            return depth
    raise UserError(f"--resnet {source}: not a ResNet's weights under torchvision's names")


def _under_the_heads_of(other: Subject, depth: int) -> Subject:
    if other.host is None or not isinstance(other.backbone, CMT):
        resnet = ResNet(depth).to(other.device)
        resnet.eval()  # not chained, because mmdet's ResNet returns None from it
        return Subject(resnet)
    cfg = deepcopy(other.host.cfg)
    stages = other.backbone.out_indices
    expansion = ResNet.arch_settings[depth][0].expansion
    widths = [64 * 2**stage * expansion for stage in stages]
    set_backbone_widths(cfg.model, other.backbone.out_channels, widths)
    cfg.model.backbone = {"type": "mmdet.ResNet", "depth": depth, "out_indices": stages}
    untrained = UntrainedModel(cfg, str(other.device))
    return Subject(untrained.model, has_random_heads=True, host=untrained)


class Square(NamedTuple):
    left: int
    top: int
    side: int


@dataclass(frozen=True)
class ModelFields:
    name: str
    fields: Fields
    random: frozenset[str]  # the fields that depend on random weights


@dataclass(frozen=True)
class Comparison:
    models: list[ModelFields]  # the user's, and then the ResNet
    inputs: str
    notes: list[str]

    def table(self) -> str:
        rows: list[list] = [["", *(f"{m.name}\n50% / 90% / 99%" for m in self.models)]]
        for layer in self._layers():
            rows.append([layer, *(_cell(model, layer) for model in self.models)])
        title = (
            "The side, in pixels, of the smallest square that holds each share of the gradient\n"
            f"of one central unit, over {self.inputs}."
        )
        marks = [f"* with {RANDOM}"] if any(model.random for model in self.models) else []
        return "\n".join([title, table(rows), *marks, *self.notes])

    def picture(self) -> Image.Image:
        layers = self._layers()
        shared = [layer for layer in layers if ", head" not in layer]
        groups = [shared, layers[len(shared) :]]
        if len(shared) > _COLUMNS:
            groups[:1] = [shared[:4], shared[4:]]
        bands = [g[at : at + _COLUMNS] for g in groups for at in range(0, len(g), _COLUMNS)]
        rows = [
            (model.name, [_panel(model, layer) for layer in band])
            for band in bands
            for model in self.models
            if model.fields.keys() & band
        ]
        return plot_fields(rows, f"Effective receptive fields, over {self.inputs}")

    def _layers(self) -> list[str]:
        layers = dict.fromkeys(layer for model in self.models for layer in model.fields)
        return sorted(layers, key=lambda layer: (", head" in layer, not layer.startswith("stage")))


def compare_fields(
    model: str | Path,
    checkpoint: str | Path | None = None,
    *,
    images: Sequence[str | Path] | None = None,
    samples: int = 8,
    image_size: Sequence[int] | None = None,
    resnet: str | Path | int | None = 50,
    attention_heads: bool = False,
    seed: int = 0,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> Comparison:
    """Measures a model's fields and a ResNet's, as `cmt-dense analyze receptive-field` does.

    `images` are files or folders. Without them, it uses random noise.
    """
    files = None if images is None else _image_files(images, samples)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        subjects = [load_subject(model, checkpoint, device=device, cfg_options=cfg_options)]
        if str(resnet).lower() != "none" and resnet is not None:
            subjects.append(load_resnet(resnet, beside=subjects[0]))
    width, height = image_size or _default_size(subjects[0])
    if width * height > _MOST_PIXELS:
        raise UserError(f"--image-size {width} {height}: must have at most {_MOST_PIXELS:,} pixels")
    pixels = _inputs(files, samples, (width, height), seed)
    models = []
    notes = []
    for subject in subjects:
        fields = effective_fields(subject, pixels, attention_heads=attention_heads, seed=seed)
        heads = {layer for layer in fields if not layer.startswith("stage")}
        random = fields if subject.weights is None else heads if subject.has_random_heads else ()
        models.append(ModelFields(subject.name, fields, frozenset(random)))
        notes.append(subject.describe())
    notes += _heads_left_out(subjects[0], models[0].fields)
    kind = "image(s)" if files else "image(s) of noise"
    return Comparison(models, f"{len(pixels)} {kind}, {width} wide and {height} high", notes)


def effective_fields(
    subject: Subject, images: Sequence[np.ndarray], *, attention_heads: bool = False, seed: int = 0
) -> Fields:
    """Returns each layer's mean |gradient| over RGB images of one size, weighted equally."""
    height, width = images[0].shape[:2]
    batches = [subject.normalized(torch.tensor(image).permute(2, 0, 1)) for image in images]
    _estimate_missing_statistics(subject, _padded(torch.cat(batches[:2])))
    generator = torch.Generator().manual_seed(seed)
    sums: dict[str, Tensor] = {}
    for batch in tqdm(batches, subject.name, leave=False, disable=None):
        with torch.enable_grad():
            padded = _padded(batch.requires_grad_())
            for layer, output in layer_outputs(subject.model, padded, attention_heads).items():
                row = height // 2 * output.shape[2] // padded.shape[2]
                column = width // 2 * output.shape[3] // padded.shape[3]
                unit = output[0, :, row, column]
                # A plain sum of the channels would vanish behind a LayerNorm.
                direction = torch.randn(len(unit), generator=generator).to(unit)
                (gradient,) = torch.autograd.grad(unit, batch, direction, retain_graph=True)
                mass = gradient[0].abs().sum(dim=0).cpu().double()
                sums[layer] = sums.get(layer, 0) + _as_shares(mass)
    return {layer: _as_shares(total).numpy() for layer, total in sums.items()}


def smallest_square(field: np.ndarray, share: float) -> Square:
    """Returns the smallest square that holds `share` of the field. It may overhang the image."""
    below = np.pad(field.cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0)))

    def masses(side: int) -> np.ndarray:
        rows, columns = (min(side, length) for length in field.shape)
        strips = below[rows:] - below[:-rows]
        return strips[:, columns:] - strips[:, :-columns]

    sides = range(1, max(field.shape) + 1)
    wanted = share * below[-1, -1] * (1 - 1e-9)
    side = sides[bisect_left(sides, wanted, key=lambda side: masses(side).max())]
    top, left = np.unravel_index(masses(side).argmax(), masses(side).shape)
    return Square(int(left), int(top), side)


def _as_shares(mass: Tensor) -> Tensor:
    return mass / mass.sum().clamp(min=torch.finfo(mass.dtype).tiny)


def _padded(batch: Tensor) -> Tensor:
    return F.pad(batch, (0, -batch.shape[3] % STRIDES[-1], 0, -batch.shape[2] % STRIDES[-1]))


def _estimate_missing_statistics(subject: Subject, batch: Tensor) -> None:
    """Sets the running statistics of untrained BatchNorms from `batch`.

    Otherwise they would do nothing in eval mode, and deep branches would fade.
    """

    def estimate(norm: Any, inputs: tuple[Tensor]) -> None:
        values = inputs[0].transpose(0, 1).flatten(1)
        if values.shape[1] > len(batch):
            norm.running_var, norm.running_mean = torch.var_mean(values, dim=1)

    norms = [m for m in subject.model.modules() if isinstance(m, _BatchNorm)]
    fresh = [m for m in norms if m.running_var is not None and (m.running_var == 1).all()]
    if fresh and (subject.weights is None or subject.has_random_heads):
        with ExitStack() as hooks, torch.no_grad():
            for norm in fresh:
                hooks.enter_context(norm.register_forward_pre_hook(estimate))
            layer_outputs(subject.model, batch)


def _default_size(subject: Subject) -> Size:
    if subject.host is None:
        return (subject.backbone.arch.native_size,) * 2
    width, height = usual_size(subject.host.cfg) or (_LARGEST_DEFAULT_SIDE,) * 2
    return min(width, _LARGEST_DEFAULT_SIDE), min(height, _LARGEST_DEFAULT_SIDE)


def _image_files(paths: Sequence[str | Path], most: int) -> list[Path]:
    files = []
    for path in map(Path, paths):
        if not path.exists():
            raise UserError(f"--images {path}: no such file or folder")
        if not (found := files_under(path, IMAGE_SUFFIXES) if path.is_dir() else [path]):
            raise UserError(f"--images {path}: holds no images")
        files += found
    count = min(most, len(files))
    return [files[index * len(files) // count] for index in range(count)]


def _inputs(files: Sequence[Path] | None, count: int, size: Size, seed: int) -> list[np.ndarray]:
    if files:
        return [np.array(ImageOps.fit(Image.fromarray(read_image(f)), size)) for f in files]
    return list(np.random.default_rng(seed).integers(0, 256, (count, *size[::-1], 3), np.uint8))


def _heads_left_out(subject: Subject, fields: Fields) -> list[str]:
    heads = [name for name, _ in subject.model.named_children() if name.endswith("head")]
    missing = [name for name in heads if not any(layer.startswith(name) for layer in fields)]
    return [f"Left out, having no map of class scores: {', '.join(missing)}."] if missing else []


def _cell(model: ModelFields, layer: str) -> str:
    if layer not in model.fields:
        return ""
    if not model.fields[layer].any():
        return "no gradient"
    sides = (f"{smallest_square(model.fields[layer], share).side:>3}" for share in SHARES)
    mark = "* " if layer in model.random else ""
    return mark + " / ".join(sides)


def _panel(model: ModelFields, layer: str) -> FieldPanel | None:
    if layer not in model.fields or not model.fields[layer].any():
        return None
    field = model.fields[layer]
    squares = {f"{share:.0%}": smallest_square(field, share) for share in SHARES[:2]}
    return FieldPanel(layer, field, squares, layer in model.random)
