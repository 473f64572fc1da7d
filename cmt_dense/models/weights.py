"""Loads weights strictly: the shipped ones, the published ones, or any model trained on CMT."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.logging import print_log
from torch import Tensor, nn

from cmt_dense import shipped
from cmt_dense.compat.checkpoint import DownloadError, read_checkpoint
from cmt_dense.errors import UserError
from cmt_dense.models.normalization import Normalization, require_published
from cmt_dense.models.variants import VARIANTS, Arch, Design, title_of

State = dict[str, Tensor]

PUBLISHED_FILES = {
    key: f"{shipped.PUBLISHED_URL}download/release-v1/cmt_{name}.pth"
    for key, name in (("ti", "tiny"), ("xs", "xs"), ("s", "small"), ("b", "base"))
}
# What a variant starts from, unless a user names other weights.
DEFAULT_WEIGHTS = {shipped.ARCH: shipped.WEIGHTS, **PUBLISHED_FILES}
CLASSES_KEY = "pretrained_classes"  # in the metadata of a whole detector that `pretrain` wrote
_STEM = "stem.conv1.weight"
_PUBLISHED_HEAD = {"_fc": "head.expand", "_bn": "head.norm", "head": "head.fc"}
# Applied in order; each rewrites one part of a name.
_PUBLISHED_TO_OURS = [
    (r"^stem_", "stem."),
    *(
        rule
        for index, letter in enumerate("abcd")
        for rule in [
            (rf"^relative_pos_{letter}$", f"stages.{index}.position_bias.table"),
            (rf"^patch_embed_{letter}\.proj\.", f"stages.{index}.downsample."),
            (rf"^patch_embed_{letter}\.norm\.", f"stages.{index}.norm."),
            (rf"^blocks_{letter}\.", f"stages.{index}.blocks."),
        ]
    ),
    (r"(\.blocks\.\d+)\.proj\.", r"\1.lpu."),
    (r"\.attn\.sr\.", ".lmhsa.reduce."),
    (r"\.attn\.", ".lmhsa."),
    (r"\.mlp\.conv1\.0\.", ".irffn.expand."),
    (r"\.mlp\.conv1\.2\.", ".irffn.expand_norm."),
    (r"\.mlp\.proj\.", ".irffn.depthwise."),
    (r"\.mlp\.proj_bn\.", ".irffn.depthwise_norm."),
    (r"\.mlp\.conv2\.0\.", ".irffn.project."),
    (r"\.mlp\.conv2\.1\.", ".irffn.project_norm."),
]


def convert_published(state: Mapping[str, Tensor]) -> State:
    """Converts the authors' parameter names to ours, and drops their classifier.

    Names that are already ours pass through.
    """
    converted = {}
    for name, tensor in state.items():
        if name.partition(".")[0] not in _PUBLISHED_HEAD:
            for pattern, replacement in _PUBLISHED_TO_OURS:
                name = re.sub(pattern, replacement, name)
            converted[name] = tensor
    return converted


def has_published_names(state: Mapping[str, Tensor]) -> bool:
    return any(name.startswith("relative_pos") for name in state)


def whole_model_weights(model: nn.Module, checkpoint: Any, source: str | Path) -> State:
    """Returns the tensors of `checkpoint` under the names that a whole `model` gives them."""
    found = weights_in(checkpoint, source)
    if not has_published_names(found):
        return found
    if "head.expand.weight" not in model.state_dict():
        raise UserError(
            f"{source}: holds an ImageNet classifier, not a whole trained model. "
            "Give it to train as --pretrained"
        )
    if getattr(model.backbone, "check_normalization", False):
        require_published(getattr(model.backbone, "host_normalization", None), source)
    state = {f"backbone.{name}": tensor for name, tensor in convert_published(found).items()}
    for name, tensor in found.items():
        layer, _, rest = name.partition(".")
        if layer in _PUBLISHED_HEAD:
            state[f"{_PUBLISHED_HEAD[layer]}.{rest}"] = tensor
    return state


def fitting_weights(model: nn.Module, checkpoint: Any, source: str | Path) -> State:
    """Returns `whole_model_weights`, and raises unless they fill `model` exactly."""
    found = whole_model_weights(model, checkpoint, source)
    wanted = model.state_dict()
    # DDQ's decoder gets a second name for some of the head's layers, once it has trained.
    own = {name.partition(".")[2]: found[name] for name in wanted.keys() & found.keys()}
    for name in found.keys() - wanted.keys():
        if (twin := own.get(name.partition(".")[2])) is not None and torch.equal(twin, found[name]):
            del found[name]
    if mismatch := describe_mismatch(wanted, found):
        raise UserError(f"{source}: does not fit the config's model: {mismatch}")
    return found


def load_backbone_weights(
    backbone: nn.Module,
    arch: Arch,
    source: str | Path,
    prefix: str | None = None,
    inputs: Normalization | None = None,
) -> None:
    """Fills every tensor of `backbone` from `source`, or changes nothing and says why."""
    if str(source).startswith((shipped.PUBLISHED_URL, shipped.WEIGHTS_SCHEME)):
        require_published(inputs, source)  # before any download
    try:
        checkpoint = read_checkpoint(source)
    except DownloadError as error:
        raise DownloadError(
            f"{error}. Fetch the weights another way and pass --pretrained FILE, or train from "
            "scratch with --pretrained none. In a config, set the backbone's init_cfg."
        ) from error
    count = fill_backbone(backbone, arch, checkpoint, source, prefix, inputs)
    print_log(f"Loaded {count} {_name(arch)} tensors from {source}", "current")


def fill_backbone(
    backbone: nn.Module,
    arch: Arch,
    checkpoint: Any,
    source: str | Path,
    prefix: str | None = None,
    inputs: Normalization | None = None,
) -> int:
    """Fills `backbone` from a checkpoint that is already read. Returns how many tensors it used."""
    found = _under(weights_in(checkpoint, source), prefix or "backbone")
    state = convert_published(found)
    if not any(name.endswith("position_bias.table") or ".lmhsa." in name for name in state):
        raise UserError(f"{source}: not CMT weights; its tensors are named {_some(found)}")

    held = VARIANTS.get(_variant_of(state) or "")
    if held is not None and held.widths != arch.widths:
        raise UserError(f"{source}: holds {_name(held)} weights, but the model is {_name(arch)}")

    wanted = backbone.state_dict()
    unbuilt = tuple(f"stages.{i}." for i in range(4) if f"stages.{i}.norm.weight" not in wanted)
    state = {name: tensor for name, tensor in state.items() if not name.startswith(unbuilt)}
    state = with_adapted_stem(state, wanted)
    is_ablated = getattr(backbone, "design", Design()) != Design()
    hint = ". An ablation needs its own weights, or --pretrained none" if is_ablated else ""
    if mismatch := describe_mismatch(wanted, state):
        raise UserError(
            f"{source}: holds {_name(held) if held else 'CMT'} weights that do not fit this "
            f"{_name(arch)}: {mismatch}{hint}"
        )
    if has_published_names(found):
        require_published(inputs, source)
    if is_ablated and (has_published_names(found) or source == shipped.WEIGHTS):
        # Without the FFN's shortcut every tensor fits, but means something else.
        raise UserError(f"{source}: holds the weights of a whole CMT{hint}")
    backbone.load_state_dict(wanted | state)
    return len(state)


def input_channels_in(checkpoint: Any, source: str | Path) -> int:
    stem = _backbone_in(checkpoint, source).get(_STEM)
    return 3 if stem is None else stem.shape[1]


def variant_in(checkpoint: Any, source: str | Path, remedy: str) -> str:
    if name := _variant_of(_backbone_in(checkpoint, source)):
        return name
    raise UserError(f"{source}: holds none of CMT's published variants. {remedy}")


def _variant_of(backbone: State) -> str | None:
    norms = (backbone.get(f"stages.{index}.norm.weight") for index in range(4))
    widths = tuple(len(norm) for norm in norms if norm is not None)
    fitting = (name for name, arch in VARIANTS.items() if arch.widths[: len(widths)] == widths)
    return next(fitting, None) if widths else None


def pretrained_classes(checkpoint: Any) -> list[str] | None:
    """Returns the classes of a detector that `pretrain` wrote, or None for any other file.

    Training starts from only the backbone of any other file.
    """
    metadata = checkpoint.get("metadata") if isinstance(checkpoint, Mapping) else None
    listed = metadata.get(CLASSES_KEY) if isinstance(metadata, Mapping) else None
    return None if listed is None else json.loads(listed)


def fill_part(
    part: nn.Module, name: str, checkpoint: Any, source: str, fresh: Collection[str] = ()
) -> None:
    """Fills a neck or a head, whose key in the model is `name`, or says why it cannot.

    The layers named in `fresh` keep their own values.
    """
    found = _under(weights_in(checkpoint, source), name)
    wanted, found = (
        {key: tensor for key, tensor in state.items() if key.partition(".")[0] not in fresh}
        for state in (part.state_dict(), found)
    )
    if mismatch := describe_mismatch(wanted, found):
        raise UserError(
            f"{source}: does not fit this {name}: {mismatch}. To start it from random weights, "
            f"set model.{name}.init_cfg=None"
        )
    part.load_state_dict(part.state_dict() | found)
    print_log(f"Loaded {len(found)} tensors of the {name} from {source}", "current")


def weights_in(checkpoint: Any, source: str | Path) -> State:
    """Returns the tensors of a published checkpoint, an mmengine one or a bare state dict."""
    if isinstance(checkpoint, Mapping):
        for state in (checkpoint.get("model"), checkpoint.get("state_dict"), checkpoint):
            if isinstance(state, Mapping):
                tensors = {str(k): v for k, v in state.items() if isinstance(v, Tensor)}
                if tensors:
                    return {name.removeprefix("module."): t for name, t in tensors.items()}
        raise UserError(f"{source}: holds no weights, only {_some(list(map(str, checkpoint)))}")
    raise UserError(f"{source}: holds a {type(checkpoint).__name__}, not a model's weights")


def describe_mismatch(wanted: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> str:
    """Returns why `found` does not fit a model with the state `wanted`, or "" if it fits."""
    problems = {
        # BatchNorm's step counter does not affect results, and converters often drop it.
        "missing": [n for n in wanted if n not in found and not n.endswith("num_batches_tracked")],
        "unexpected": [name for name in found if name not in wanted],
        "of another shape": [
            f"{name} is {list(found[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in found and found[name].shape != tensor.shape
        ],
    }
    return "; ".join(
        f"{len(names)} {kind} ({_some(names)})" for kind, names in problems.items() if names
    )


def _backbone_in(checkpoint: Any, source: str | Path) -> State:
    return convert_published(_under(weights_in(checkpoint, source), "backbone"))


def with_adapted_stem(state: State, wanted: Mapping[str, Tensor]) -> State:
    """Returns `state` with an RGB stem adapted to the number of input channels in `wanted`."""
    stems = (name for name in state.keys() & wanted.keys() if name.endswith(_STEM))
    return state | {name: _adapted(state[name], wanted[name].shape[1]) for name in stems}


def _adapted(kernel: Tensor, channels: int) -> Tensor:
    """Adapts an RGB kernel to another number of channels, keeping its response to grey.

    The channels take red, green and blue in turn, and those of one colour share its weights.
    """
    if kernel.ndim != 4 or kernel.shape[1] != 3 or channels == 3:
        return kernel
    if channels < 3:
        return kernel.sum(dim=1, keepdim=True).expand(-1, channels, -1, -1) / channels
    colours = torch.arange(channels) % 3
    return kernel[:, colours] / colours.bincount()[colours, None, None]


def _under(state: State, prefix: str) -> State:
    """Returns the tensors under `prefix`, without it, or all of `state` if there are none."""
    prefix = prefix.rstrip(".") + "."
    return {n.removeprefix(prefix): t for n, t in state.items() if n.startswith(prefix)} or state


def _name(arch: Arch) -> str:
    for key, variant in VARIANTS.items():
        if variant == arch:
            return f"{title_of(key)} (arch={key!r})"
    return f"CMT of widths {list(arch.widths)}"


def _some(names: Collection[str]) -> str:
    return ", ".join(list(names)[:3]) + (", …" if len(names) > 3 else "")
