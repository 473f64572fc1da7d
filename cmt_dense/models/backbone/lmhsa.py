"""Lightweight multi-head self-attention."""

from torch import Tensor, nn

from cmt_dense.models.backbone.attention import biased_attention
from cmt_dense.models.backbone.key_pooling import pooled
from cmt_dense.models.backbone.norms import is_fixed, merge_norm_after
from cmt_dense.models.backbone.position_bias import BiasFactors
from cmt_dense.models.backbone.recompute import keeping_one_map
from cmt_dense.models.layers import (
    ByChannel,
    NormConfig,
    as_map,
    as_tokens,
    build_norm,
    is_traced,
    mixed,
)


class LMHSA(nn.Module):
    """Every position attends to a copy of the map that is `reduction` times smaller on a side."""

    def __init__(self, width: int, heads: int, reduction: int, norm_cfg: NormConfig) -> None:
        super().__init__()
        self.heads = heads
        self.head_width = width // heads
        self.reduce = nn.Sequential()
        if reduction > 1:
            self.reduce.append(ByChannel(width, reduction, stride=reduction))
            self.reduce.append(build_norm(norm_cfg, width))
        self.q = nn.Linear(width, width)
        self.k = nn.Linear(width, width)
        self.v = nn.Linear(width, width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, bias: BiasFactors) -> Tensor:
        tokens = as_tokens(x)  # [B, H, W, C]
        reduced = as_tokens(self.reduce(x))  # [B, H / reduction, W / reduction, C]
        if bias.pooling is not None:
            reduced = pooled(reduced, bias.pooling)
        q = self._split_heads(mixed(self.q, tokens))
        k = self._split_heads(mixed(self.k, reduced))
        v = self._split_heads(mixed(self.v, reduced))
        shape = tokens.shape

        def project(heads: Tensor) -> Tensor:
            return as_map(mixed(self.proj, heads.transpose(1, 2).reshape(shape)))

        heads = biased_attention(q, k, v, bias)
        if not is_traced() and heads.transpose(1, 2).is_contiguous():
            return project(heads)
        # Attention keeps its own output, so the copy that joins the heads need not be kept too.
        return keeping_one_map(project, self.proj, heads)

    def fuse(self) -> None:
        if len(self.reduce) == 2 and is_fixed(self.reduce[1]):
            merge_norm_after(self.reduce[0], self.reduce.pop(1))

    def _split_heads(self, tokens: Tensor) -> Tensor:
        """Reshapes [B, H, W, C] to [B, heads, H·W, C / heads]."""
        # With unflatten, the exporter would treat the batch size as a constant.
        batch, rows, columns, _ = tokens.shape
        return tokens.reshape(batch, rows * columns, self.heads, self.head_width).transpose(1, 2)
