"""The CMT block, and its local perception unit."""

import torch
from torch import Tensor, nn

from cmt_dense.kernels.calling import takes
from cmt_dense.models.backbone.dilation import ImageDropPath
from cmt_dense.models.backbone.irffn import IRFFN, PlainFFN
from cmt_dense.models.backbone.lmhsa import LMHSA
from cmt_dense.models.backbone.position_bias import BiasFactors
from cmt_dense.models.layers import ChannelNorm, Depthwise, NormConfig, is_stock
from cmt_dense.models.variants import Design


class LPU(Depthwise):
    """The local perception unit: x plus a depthwise 3×3 convolution of x."""


class Block(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        reduction: int,
        ffn_ratio: float,
        drop_path: ImageDropPath,
        norm_cfg: NormConfig,
        design: Design,
    ) -> None:
        super().__init__()
        self.lpu = LPU(width) if design.lpu else nn.Identity()
        self.norm1 = ChannelNorm(width, eps=1e-6)
        self.lmhsa = LMHSA(width, heads, reduction, norm_cfg)
        self.norm2 = ChannelNorm(width, eps=1e-6)
        self.irffn = (
            PlainFFN(width, ffn_ratio)
            if design.ffn == "plain"
            else IRFFN(width, ffn_ratio, norm_cfg, has_shortcut=design.ffn == "irffn")
        )
        self.drop_path = drop_path

    def forward(self, x: Tensor, bias: BiasFactors) -> Tensor:
        x = self.lpu(x)
        # Add in place where possible: on a CPU, allocating the result costs more than the sum.
        add = Tensor.add_ if takes(x) and self._owns_its_map() else Tensor.add
        x = add(x, self.drop_path(self.lmhsa(self.norm1(x), bias)))
        return add(x, self.drop_path(self.irffn(self.norm2(x))))

    def _owns_its_map(self) -> bool:
        """Whether the map may be changed in place: neither autograd nor a hook can hold it."""
        layers = self.lpu, self.norm1, self.norm2
        return not torch.is_grad_enabled() and all(is_stock(m, LPU, ChannelNorm) for m in layers)
