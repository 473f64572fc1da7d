"""Checks that CMT fits the detector, segmenter or classifier that it is put into."""

from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from cmt_dense.errors import UserError
from cmt_dense.models.backbone import CMT
from cmt_dense.models.normalization import Normalization

# Another library's `in_channels` could mean anything.
_KNOWN_PACKAGES = ("mmdet.", "mmseg.", "cmt_dense.")

_LIBRARIES = ("mmdet.", "mmseg.", "mmpretrain.")
_HEADS = ("decode_head", "auxiliary_head", "panoptic_head", "head")
# mmseg attaches a list of heads empty, and then fills it.
_head_lists: WeakKeyDictionary[nn.Module, tuple[str, CMT]] = WeakKeyDictionary()


def check_widths(name: str, part: nn.Module, backbone: CMT) -> None:
    """Raises unless `part`, the config's `model.<name>`, takes the widths that CMT outputs."""
    if isinstance(part, nn.Sequential) and len(part):  # a list of necks
        name = f"{name}[0]"
        part = part[0]
    if not type(part).__module__.startswith(_KNOWN_PACKAGES):
        return
    find = _head_problems if hasattr(part, "in_index") else _pyramid_problems
    find = _classifier_problems if name == "head" else find
    if problems := list(find(f"model.{name}", part, backbone)):
        raise UserError(f"CMT gives widths {list(backbone.out_channels)}. {'. '.join(problems)}")


def _head_problems(name: str, head: Any, backbone: CMT) -> Iterator[str]:
    """Yields the fixes for an mmseg head, which picks its levels by `in_index`."""
    given = backbone.out_channels
    levels = [head.in_index] if isinstance(head.in_index, int) else head.in_index
    if not all(-len(given) <= level < len(given) for level in levels):
        yield f"{name}.in_index is {head.in_index}, but the levels are 0 to {len(given) - 1}"
        return
    right = [given[level] for level in levels]
    if head.input_transform == "resize_concat":
        if head.in_channels != sum(right):
            yield f"Set {name}.in_channels={right}"
    elif head.input_transform is None:
        if head.in_channels != right[0]:
            yield f"Set {name}.in_channels={right[0]}, not {head.in_channels}"
    elif list(head.in_channels) != right:
        yield f"Set {name}.in_channels={right}, not {list(head.in_channels)}"
    shortcut = getattr(head, "c1_bottleneck", None)  # DeepLabV3+
    if shortcut is not None and shortcut.in_channels != given[0]:
        yield f"Set {name}.c1_in_channels={given[0]}, not {shortcut.in_channels}"


def _classifier_problems(name: str, head: Any, backbone: CMT) -> Iterator[str]:
    last = backbone.out_channels[-1]
    if getattr(head, "in_channels", last) != last:
        yield f"Set {name}.in_channels={last}, not {head.in_channels}"


def _pyramid_problems(name: str, part: nn.Module, backbone: CMT) -> Iterator[str]:
    """Yields the fixes for a neck or a MaskFormer head, which takes every level."""
    expected = _expected_widths(part)
    right = list(backbone.out_channels)
    order = -1 if type(part).__name__ == "YOLOV3Neck" else 1
    if expected is None or expected == right[::order]:
        return
    if len(expected) != len(right) and len(expected) <= 4:
        stages = tuple(range(4)[-len(expected) :])
        widths = [backbone.arch.widths[stage] for stage in stages]
        yield (
            f"For the {len(expected)} levels of {name}, set model.backbone.out_indices={stages} "
            f"and {name}.in_channels={widths[::order]}"
        )
    else:
        yield f"Set {name}.in_channels={right[::order]}, not {expected}"


def _expected_widths(part: Any) -> list[int] | None:
    part = getattr(part, "pixel_decoder", part)
    # These two do not store `in_channels`, so it is read from their convolutions.
    match type(part).__name__:
        case "ChannelMapper":
            return [conv.in_channels for conv in part.convs]
        case "MSDeformAttnPixelDecoder":
            return [conv.in_channels for conv in (*part.input_convs, *part.lateral_convs)][::-1]
    widths = getattr(part, "in_channels", None)
    return list(widths) if isinstance(widths, Sequence) else None


def install() -> None:
    """Checks each neck or head as it is attached to a model whose backbone is CMT.

    A backbone sees only its own part of the config, and OpenMMLab's scripts run no other code of
    ours. So PyTorch's module registration hook is the only place that sees both parts.
    """
    register_module_module_registration_hook(_on_attach)


def _on_attach(host: nn.Module, name: str, part: nn.Module | None) -> None:
    if name == "backbone" and isinstance(part, CMT):
        part.host_normalization = Normalization.of(getattr(host, "data_preprocessor", None))
    elif part is None:
        return
    elif isinstance(host, nn.ModuleList) and host in _head_lists:
        list_name, listed_on = _head_lists[host]
        check_widths(f"{list_name}[{name}]", part, listed_on)
    elif name == "neck" or (name in _HEADS and getattr(host, "neck", None) is None):
        backbone = getattr(host, "backbone", None)
        # A model of the user's own may do anything between its backbone and the next part.
        if isinstance(backbone, CMT) and type(host).__module__.startswith(_LIBRARIES):
            if isinstance(part, nn.ModuleList):
                _head_lists[part] = name, backbone
            else:
                check_widths(name, part, backbone)
