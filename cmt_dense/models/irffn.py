"""The inverted residual feed-forward network."""

import torch.nn.functional as F
from torch import Tensor, nn

from cmt_dense.models.layers import NormConfig, build_norm


class IRFFN(nn.Module):
    def __init__(self, width: int, ratio: float, norm_cfg: NormConfig) -> None:
        super().__init__()
        hidden = int(width * ratio)
        self.expand = nn.Conv2d(width, hidden, 1)
        self.expand_norm = build_norm(norm_cfg, hidden)
        self.depthwise = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.depthwise_norm = build_norm(norm_cfg, hidden)
        self.project = nn.Conv2d(hidden, width, 1)
        self.project_norm = build_norm(norm_cfg, width)

    def forward(self, x: Tensor) -> Tensor:
        # One step to a line, so that inference holds two of the wide maps at a time.
        x = F.gelu(self.expand(x))  # [B, hidden, H, W]
        x = self.expand_norm(x)
        x = self.depthwise(x).add_(x)
        x = F.gelu(x)
        x = self.depthwise_norm(x)
        return self.project_norm(self.project(x))  # [B, width, H, W]
