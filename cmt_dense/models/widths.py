"""Checks that a neck or head of OpenMMLab's expects the widths that the backbone gives."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from cmt_dense.errors import UserError
from cmt_dense.models.backbone import CMT

# Another library's `in_channels` could mean anything.
_KNOWN_PACKAGES = ("mmdet.", "mmseg.", "cmt_dense.")


def check_widths(name: str, part: nn.Module, backbone: CMT) -> None:
    """`part` reads the backbone's maps, and has the key `name` in the config's model."""
    if isinstance(part, nn.Sequential) and len(part):  # a list of necks
        name, part = f"{name}[0]", part[0]
    if not type(part).__module__.startswith(_KNOWN_PACKAGES):
        return
    find = _head_problems if hasattr(part, "in_index") else _pyramid_problems
    find = _classifier_problems if name == "head" else find
    if problems := list(find(f"model.{name}", part, backbone)):
        raise UserError(f"CMT gives widths {list(backbone.out_channels)}. {'. '.join(problems)}")


def _head_problems(name: str, head: Any, backbone: CMT) -> Iterator[str]:
    """An mmseg head picks its levels by `in_index`."""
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
    """A neck, or a MaskFormer head, takes every level."""
    expected, right = _expected_widths(part), list(backbone.out_channels)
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
    # These two do not keep their argument.
    match type(part).__name__:
        case "ChannelMapper":
            return [conv.in_channels for conv in part.convs]
        case "MSDeformAttnPixelDecoder":
            return [conv.in_channels for conv in (*part.input_convs, *part.lateral_convs)][::-1]
    widths = getattr(part, "in_channels", None)
    return list(widths) if isinstance(widths, Sequence) else None
