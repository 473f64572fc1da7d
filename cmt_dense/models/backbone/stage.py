"""One stage: halve the map, then run blocks that share a position bias."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cmt_dense.kernels.calling import widened
from cmt_dense.models.backbone.attention import shared_by_blocks
from cmt_dense.models.backbone.block import Block
from cmt_dense.models.backbone.dilation import ImageDropPath
from cmt_dense.models.backbone.position_bias import NoPositionBias, PositionBias
from cmt_dense.models.backbone.recompute import recomputed
from cmt_dense.models.layers import ChannelNorm, NormConfig
from cmt_dense.models.variants import STRIDES, Arch, Design


class Stage(nn.Module):
    def __init__(
        self,
        arch: Arch,
        index: int,
        bias_resize: str,
        drop_path_rates: Sequence[float],
        norm_cfg: NormConfig,
        with_cp: bool,
        design: Design,
        copies: int,
    ) -> None:
        super().__init__()
        in_width = (arch.stem_width, *arch.widths)[index]
        width = arch.widths[index]
        heads = arch.heads[index]
        reduction = arch.reductions[index]
        self.with_cp = with_cp
        is_patched = index == 0 and design.stem == "patch"
        self.downsample = nn.Identity() if is_patched else nn.Conv2d(in_width, width, 2, stride=2)
        self.norm = ChannelNorm(width, eps=1e-5)
        if drop_path_rates:  # without blocks, a bias would get no gradient, and DDP would fail
            side = arch.native_size // STRIDES[index]
            self.position_bias = (
                PositionBias(heads, side, reduction, bias_resize)
                if design.position_bias
                else NoPositionBias(heads, reduction)
            )
        self.blocks = nn.ModuleList(
            Block(
                width,
                heads,
                reduction,
                arch.ffn_ratio,
                ImageDropPath(rate, copies),
                norm_cfg,
                design,
            )
            for rate in drop_path_rates
        )

    def forward(self, x: Tensor, max_keys: int | None = None) -> Tensor:
        x = self.norm(widened(self.downsample(x), self.norm.weight))
        if not self.blocks:
            return x
        bias = self.position_bias(x.shape[2], x.shape[3], max_keys)
        bias = shared_by_blocks(bias, len(self.blocks), x)
        if self.blocks[0]._compiled_call_impl:  # given a view, the block would be compiled again
            x = x.clone()
        recompute = self.with_cp and torch.is_grad_enabled()
        for block in self.blocks:
            x = recomputed(block, block, x, bias) if recompute else block(x, bias)
        return _with_channels_last_gradient(x) if x.requires_grad else x


def _with_channels_last_gradient(x: Tensor) -> Tensor:
    """Returns a view of x whose gradient is made channels-last in the backward pass.

    A neck's gradient has the contiguous layout, which would put every block on slow kernels.
    The views cost nothing in the forward pass.
    """
    tokens = x.permute(0, 2, 3, 1)
    return tokens.flatten(1).view_as(tokens).permute(0, 3, 1, 2)
