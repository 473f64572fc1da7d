"""Decoder heads for mmseg. Importing this imports mmseg, which the backbone never does."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmengine.registry import MODELS
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor, nn

from cmt_dense.compat import install_for_mmseg
from cmt_dense.errors import UserError
from cmt_dense.models.layers import tolerant_norm

__all__ = ["DilatedConvHead", "TransposedConvHead"]


class TransposedUpsample(nn.Module):
    """A 4×4 transposed convolution of stride 2 that cannot make a checkerboard.

    A checkerboard appears when the four output phases sum different taps. Here the kernel is a
    learned 3×3 one convolved with a 2×2 box, so every phase sums all nine, whatever is learned.
    The parameter is an offset from bilinear upsampling, so weight decay pulls towards bilinear.
    """

    tent: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.offset = nn.Parameter(torch.zeros(channels, channels, 3, 3))
        taps = torch.tensor([0.25, 0.5, 0.25])
        tent = torch.eye(channels)[:, :, None, None] * torch.outer(taps, taps)
        self.register_buffer("tent", tent, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        kernel = F.pad(self.tent + self.offset, (1, 1, 1, 1))
        kernel = kernel[..., 1:, :] + kernel[..., :-1, :]
        kernel = kernel[..., 1:] + kernel[..., :-1]
        kernel = kernel.view(self.channels, self.channels, 4, 4)  # the ONNX exporter must know this
        # Repeating the edge, as bilinear resizing does, keeps the borders from fading.
        x = F.pad(x, (1, 1, 1, 1), mode="replicate")
        return F.conv_transpose2d(x, kernel, stride=2, padding=3)


class BilinearUpsample(nn.Upsample):
    def __init__(self, channels: int) -> None:
        super().__init__(scale_factor=2, mode="bilinear")


UPSAMPLERS = {"bilinear": BilinearUpsample, "transposed": TransposedUpsample}


def fit(x: Tensor, level: Tensor) -> Tensor:
    """Crops, pads or resizes an upsampled map to the size of the `level` that it is added to."""
    rows, columns = level.shape[2] - x.shape[2], level.shape[3] - x.shape[3]
    if rows == columns == 0 and not torch.jit.is_tracing():  # a trace must serve odd sizes too
        return x
    if abs(rows) <= 1 and abs(columns) <= 1:
        # The backbone rounded an odd size. Resizing would shift the whole map against the level.
        x = F.pad(x, (0, 1, 0, 1), mode="replicate")
        return x[..., : level.shape[2], : level.shape[3]]
    return F.interpolate(x, level.shape[2:], mode="bilinear")  # as for a dilated ResNet


class TopDownHead(BaseDecodeHead):
    """A decoder that goes from coarse to fine: it doubles the map, adds a level, and mixes them."""

    def __init__(
        self,
        in_channels: Sequence[int],
        channels: int,
        *,
        upsample: str,
        in_index: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        name = type(self).__name__
        if not isinstance(in_channels, Sequence) or len(in_channels) < 2:
            raise UserError(f"{name}: in_channels must list each level's width, not {in_channels}")
        in_index = range(len(in_channels)) if in_index is None else in_index
        if not isinstance(in_index, Sequence) or len(in_index) != len(in_channels):
            raise UserError(f"{name}: in_index must list {len(in_channels)} levels, not {in_index}")
        if upsample not in UPSAMPLERS:
            raise UserError(f"{name}: upsample must be one of {list(UPSAMPLERS)}, not {upsample!r}")
        options = {"norm_cfg": {"type": "BN"}, **options, "input_transform": "multiple_select"}
        super().__init__(list(in_channels), channels, in_index=list(in_index), **options)
        self.laterals = nn.ModuleList(self.conv_block(width, 1) for width in in_channels)
        self.upsamples = nn.ModuleList(UPSAMPLERS[upsample](channels) for _ in in_channels[1:])
        self.mixers = nn.ModuleList(self.conv_block(channels, 3) for _ in in_channels[1:])

    def conv_block(self, width: int, kernel_size: int, dilation: int = 1) -> nn.Module:
        return ConvModule(
            width,
            self.channels,
            kernel_size,
            padding=dilation * (kernel_size // 2),
            dilation=dilation,
            conv_cfg=self.conv_cfg,
            norm_cfg=self.norm_cfg and tolerant_norm(self.norm_cfg),
            act_cfg=self.act_cfg,
        )

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Returns the logits, at the size of the finest level."""
        levels = self._transform_inputs(inputs)
        x = self.laterals[-1](levels[-1])
        for index in reversed(range(len(levels) - 1)):
            x = fit(self.upsamples[index](x), levels[index])
            x = self.mixers[index](x + self.laterals[index](levels[index]))
        return self.cls_seg(x)


@MODELS.register_module()
class TransposedConvHead(TopDownHead):
    """Climbs from stride 32 to stride 4 by learned upsampling, joining each level on the way.

    Args:
        in_channels: The width of each level, finest first.
        channels: The head's own width.
        **options: `num_classes`, and the other arguments of every mmseg head.
    """

    def __init__(self, in_channels: Sequence[int], channels: int = 256, **options: Any) -> None:
        super().__init__(in_channels, channels, upsample="transposed", **options)


@MODELS.register_module()
class DilatedConvHead(TopDownHead):
    """Gathers context at stride 16 with a chain of dilated convolutions, then adds the fine levels.

    Args:
        in_channels: The width of each level, finest first.
        channels: The head's own width.
        dilations: The chain's rates. It reaches `sum(dilations)` cells each way; the default
            spans the 32×32 map of a 512×512 crop.
        upsample: "bilinear", or "transposed" for the learned upsampling of `TransposedConvHead`.
        **options: `num_classes`, and the other arguments of every mmseg head.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        channels: int = 256,
        *,
        dilations: Sequence[int] = (1, 2, 4, 8),
        upsample: str = "bilinear",
        **options: Any,
    ) -> None:
        _check_no_holes(dilations)
        super().__init__(in_channels, channels, upsample=upsample, **options)
        # The first mixer on the way down sees the two coarsest levels, joined.
        blocks = (self.conv_block(channels, 3, rate) for rate in dilations)
        self.mixers[-1] = DilatedContext(blocks, max(dilations))


class DilatedContext(nn.Module):
    """A chain of residual dilated convolutions, whose output mixes near and far context."""

    def __init__(self, blocks: Iterable[nn.Module], largest_rate: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.largest_rate = largest_rate

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.largest_rate >= max(2, *x.shape[2:]):
            warnings.warn(
                f"DilatedConvHead: a rate of {self.largest_rate} reaches only padding on a map of "
                f"{x.shape[2]}×{x.shape[3]}. Shorten `dilations`, or train on larger crops.",
                stacklevel=1,
            )
        for block in self.blocks:
            x = x + block(x)
        return x


def _check_no_holes(dilations: Sequence[int]) -> None:
    is_list = isinstance(dilations, Sequence) and dilations
    if not is_list or not all(isinstance(rate, int) and rate > 0 for rate in dilations):
        raise UserError(f"DilatedConvHead: dilations must be positive integers, not {dilations!r}")
    reach = 0
    for rate in sorted(dilations):
        # The taps are `rate` apart, and the receptive fields behind them must leave no gap.
        if rate > 2 * reach + 1:
            raise UserError(
                f"DilatedConvHead: dilations {tuple(dilations)} leave holes in the receptive "
                f"field. {rate} can be at most {2 * reach + 1}: twice the smaller rates' sum, "
                "plus one"
            )
        reach += rate


class LightSegHead(DilatedConvHead):
    """A `DilatedConvHead` whose loss uses every `loss_stride`-th row and column of the labels.

    The logits are four times coarser than the labels, so the other pixels add little but time.
    """

    def __init__(self, *args: Any, loss_stride: int = 3, **options: Any) -> None:
        super().__init__(*args, **options)
        self.loss_stride = loss_stride
        context: Any = self.mixers[-1]
        context.largest_rate = 0  # no warning: the plan picks its crops, and not the user

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return super().forward([x.contiguous(memory_format=torch.channels_last) for x in inputs])

    def loss_by_feat(self, logits: Tensor, samples: Sequence[Any]) -> dict[str, Tensor]:
        labels = self._stack_batch_gt(samples)[:, 0]
        step = self.loss_stride
        taken = slice(step // 2, None, step)
        down, across = (
            self._enlarger(old, new, logits)[:, taken]
            for old, new in zip(logits.shape[2:], labels.shape[1:], strict=True)
        )
        logits = down.T @ logits @ across
        labels = labels[:, taken, taken]
        losses = self.loss_decode
        return {
            str(loss.loss_name): loss(logits, labels, ignore_index=self.ignore_index)
            for loss in (losses if isinstance(losses, nn.ModuleList) else [losses])
        }

    def _enlarger(self, old: int, new: int, like: Tensor) -> Tensor:
        """Returns mmseg's resizing along one axis as an [old, new] matrix, a column per pixel."""
        identity = torch.eye(old, device=like.device)[None]
        return F.interpolate(identity, new, mode="linear", align_corners=self.align_corners)[0].to(
            like
        )


install_for_mmseg()
