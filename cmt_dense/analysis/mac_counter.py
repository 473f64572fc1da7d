"""Runs a model's inference on one image, and counts each module's multiply-accumulates (MACs).

It watches PyTorch's operators and not its layers, so it also sees what is called as a function,
as attention is.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from cmt_dense.media.header import Size
from cmt_dense.models.backbone.lmhsa import LMHSA
from cmt_dense.models.backbone.position_bias import PositionBias

aten = torch.ops.aten
_ATTENTION_LAYER = re.compile("Attention|Attn|MSA|NonLocal")

_PLAIN_ROI_HEADS = ("StandardRoIHead", "CascadeRoIHead")


def _convolution(output: Tensor, x: Tensor, weight: Tensor, *options: Any) -> int:
    is_transposed = options[4]
    return (x if is_transposed else output).numel() * weight[0].numel()


def _product(output: Tensor, *operands: Tensor) -> int:
    return output.numel() * operands[-2].shape[-1]


def _fused_attention(output: Any, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> int:
    return q[..., 0].numel() * k.shape[-2] * (k.shape[-1] + v.shape[-1])


_MACS: dict[Any, Callable[..., int]] = {
    aten.convolution: _convolution,
    aten._scaled_dot_product_flash_attention_for_cpu: _fused_attention,
    **dict.fromkeys((aten.mm, aten.addmm, aten.bmm, aten.baddbmm), _product),
}


@dataclass
class MacCount:
    """The MACs of a run, keyed by the name of the innermost module that was running."""

    macs: Counter[str] = field(default_factory=Counter)
    attention_macs: Counter[str] = field(default_factory=Counter)  # a part of `macs`
    positions: dict[str, int] = field(default_factory=dict)  # the queries of each LMHSA


@contextmanager
def counting(model: nn.Module) -> Iterator[MacCount]:
    """Counts the MACs that `model` runs inside the context, on the CPU or the meta device.

    The counted operators are not computed: they return zeros.
    """
    watcher = _Watcher()
    with ExitStack() as stack:
        for name, module in model.named_modules():
            # Hooks would miss the heads, whose `forward` OpenMMLab calls by name.
            watched = partial(watcher.run, name, module, module.forward)
            stack.enter_context(patch.object(module, "forward", watched))
        # nn.MultiheadAttention's fast path is one operator, projections and all.
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.no_grad(), watcher:
            yield watcher.tally


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tally = MacCount()
        self.running: list[tuple[str, nn.Module | None]] = [("", None)]

    def run(self, name: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.running.append((name, module))
        output = forward(*args, **kwargs)
        self.running.pop()
        name, parent = self.running[-1]
        # CMT's kernels carry the position bias too, in a way that depends on the device. So its
        # two products are counted from the queries and keys that go in.
        if isinstance(parent, LMHSA) and module is parent.q:
            self.tally.positions[name] = output[0, ..., 0].numel()
        elif isinstance(parent, LMHSA) and module is parent.k:
            self._book(name, 2 * self.tally.positions[name] * output.numel(), True)
        return output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = func.overloadpacket
        (name, module) = self.running[-1]
        if operator not in _MACS:
            output = func(*args, **kwargs or {})
            if operator is aten.grid_sampler_2d and _is_attention(module):
                self._book(name, output.numel(), True)  # deformable attention weighs each sample
            return output
        output = _zeros_from(func, args, kwargs or {})
        if not isinstance(module, LMHSA | PositionBias):
            is_fused = _MACS[operator] is _fused_attention
            is_batched = operator in (aten.bmm, aten.baddbmm)
            macs = _MACS[operator](output, *args)
            self._book(name, macs, is_fused or (is_batched and _is_attention(module)))
        return output

    def _book(self, name: str, macs: int, is_attention: bool) -> None:
        self.tally.macs[name] += macs
        self.tally.attention_macs[name] += macs if is_attention else 0


def _is_attention(module: nn.Module | None) -> bool:
    return bool(_ATTENTION_LAYER.search(type(module).__name__))


def _zeros_from(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns zeros in the shape of the operator's result."""
    device = args[0].device
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    return tree_map_only(Tensor, partial(torch.zeros_like, device=device), func(*args, **kwargs))


def run_inference(model: Any, size: Size, device: str) -> list[str]:
    """Runs the model on a blank image. Returns notes on work that depends on the image."""
    width, height = size
    images = torch.zeros(1, _input_channels(model), height, width, device=device)
    shapes = ("ori_shape", "img_shape", "pad_shape", "batch_input_shape")
    meta = {**dict.fromkeys(shapes, (height, width)), "scale_factor": (1.0, 1.0)}
    if hasattr(model, "encode_decode"):
        model.encode_decode(images, [meta])
    elif hasattr(model, "roi_head"):
        return _run_two_stages(model, images, meta)
    elif hasattr(model, "with_bbox"):
        model(images, _samples(meta), mode="tensor")
        if extractor := getattr(
            head := getattr(model, "bbox_head", None), "mask_roi_extractor", None
        ):
            masks = model.test_cfg["max_per_img"]
            _run_on_regions(head, model.bbox_head.mask_head, extractor, masks, images)
            return [f"The mask head is counted on {masks:,} masks."]
    else:
        model(images)
    return []


def _input_channels(model: Any) -> int:
    backbone = getattr(model, "backbone", model)
    return next((m.in_channels for m in backbone.modules() if isinstance(m, nn.Conv2d)), 3)


def _samples(meta: dict[str, Any]) -> list[Any]:
    from mmdet.structures import DetDataSample  # a backbone alone needs no mmdet

    return [DetDataSample(metainfo=meta)]


def _run_two_stages(model: Any, images: Tensor, meta: dict[str, Any]) -> list[str]:
    heads = model.roi_head
    limits = model.test_cfg
    if type(heads).__name__ not in _PLAIN_ROI_HEADS or not model.with_rpn:
        if heads.test_cfg:
            heads.test_cfg = type(heads.test_cfg)(heads.test_cfg, score_thr=-1)
        model(images, _samples(meta), mode="predict")
        return ["roi_head depends on the image, and is counted on all that a blank one proposes."]
    model.rpn_head(model.extract_feat(images))
    boxes = limits["rpn"]["max_per_img"]
    masks = limits["rcnn"]["max_per_img"]
    _run_on_regions(heads, heads.bbox_head, heads.bbox_roi_extractor, boxes, images)
    counted = f"{boxes:,} proposals"
    if heads.with_mask:
        _run_on_regions(heads, heads.mask_head, heads.mask_roi_extractor, masks, images)
        counted += f" and {masks:,} masks"
    return [f"roi_head depends on the image, and is counted at the config's most: {counted}."]


def _run_on_regions(roi_head: Any, heads: Any, extractors: Any, count: int, like: Tensor) -> None:
    for head, extractor in zip(_stages(heads), _stages(extractors), strict=True):
        regions = like.new_zeros(
            count, extractor.out_channels, *extractor.roi_layers[0].output_size
        )
        head(
            roi_head.shared_head(regions)
            if getattr(roi_head, "with_shared_head", False)
            else regions
        )


def _stages(part: Any) -> Sequence[Any]:
    return list(part) if isinstance(part, nn.ModuleList) else [part]
