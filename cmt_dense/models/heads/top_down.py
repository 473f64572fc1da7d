"""The walk down the pyramid that both heads share."""

from collections.abc import Sequence
from typing import Any

from mmcv.cnn import ConvModule
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor, nn

from cmt_dense.errors import UserError
from cmt_dense.models.heads.upsampling import UPSAMPLERS, fit
from cmt_dense.models.layers import tolerant_norm


class TopDownHead(BaseDecodeHead):
    """From the coarsest level to the finest: double the map, add the next level, and mix them."""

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
        """Logits at the finest level's size."""
        levels = self._transform_inputs(inputs)
        x = self.laterals[-1](levels[-1])
        for index in reversed(range(len(levels) - 1)):
            x = fit(self.upsamples[index](x), levels[index])
            x = self.mixers[index](x + self.laterals[index](levels[index]))
        return self.cls_seg(x)
