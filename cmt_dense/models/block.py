"""The CMT block."""

from mmcv.cnn.bricks import DropPath
from torch import Tensor, nn

from cmt_dense.models.irffn import IRFFN
from cmt_dense.models.layers import ChannelNorm, NormConfig
from cmt_dense.models.lmhsa import LMHSA
from cmt_dense.models.lpu import LPU
from cmt_dense.models.position_bias import BiasFactors


class Block(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        reduction: int,
        ffn_ratio: float,
        drop_path_rate: float,
        norm_cfg: NormConfig,
    ) -> None:
        super().__init__()
        self.lpu = LPU(width)
        self.norm1 = ChannelNorm(width, eps=1e-6)
        self.lmhsa = LMHSA(width, heads, reduction, norm_cfg)
        self.norm2 = ChannelNorm(width, eps=1e-6)
        self.irffn = IRFFN(width, ffn_ratio, norm_cfg)
        self.drop_path = DropPath(drop_path_rate)

    def forward(self, x: Tensor, bias: BiasFactors) -> Tensor:
        x = self.lpu(x)
        x = x + self.drop_path(self.lmhsa(self.norm1(x), bias))
        return x + self.drop_path(self.irffn(self.norm2(x)))
