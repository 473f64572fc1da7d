"""CMT's own classification head, for mmpretrain's ImageClassifier."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from mmpretrain.models import ClsHead
from torch import Tensor, nn

from cmt_dense.models.layers import NormConfig, build_norm


class CMTHead(ClsHead):
    """A 1×1 convolution, BatchNorm and SiLU on the last map; then its average, and a linear layer.

    It pools by itself, so the model needs no neck. `options` are those of mmpretrain's `ClsHead`.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        hidden_channels: int = 1280,
        dropout: float = 0.1,
        norm_cfg: NormConfig | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.num_classes = num_classes
        self.in_channels = in_channels
        self.expand = nn.Conv2d(in_channels, hidden_channels, 1)
        self.norm = build_norm(norm_cfg or {"type": "BN"}, hidden_channels)
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(hidden_channels, num_classes)
        nn.init.normal_(self.fc.weight, std=0.02)
        nn.init.zeros_(self.fc.bias)

    def pre_logits(self, feats: Sequence[Tensor]) -> Tensor:
        return F.silu(self.norm(self.expand(feats[-1]))).mean(dim=(2, 3))

    def forward(self, feats: Sequence[Tensor]) -> Tensor:
        return self.fc(self.dropout(self.pre_logits(feats)))
