"""The inverted residual feed-forward network."""

import torch
from torch import Tensor, nn

from cmt_dense.models.backbone import merging
from cmt_dense.models.backbone.recompute import activate_then
from cmt_dense.models.layers import (
    Depthwise,
    NormConfig,
    Pointwise,
    build_norm,
    in_strips,
    is_eager_cpu_inference,
)


class IRFFN(nn.Module):
    scale: Tensor  # `expand_norm`, once fused
    shift: Tensor

    def __init__(self, width: int, ratio: float, norm_cfg: NormConfig) -> None:
        super().__init__()
        hidden = int(width * ratio)
        self.expand = Pointwise(width, hidden)
        self.expand_norm = build_norm(norm_cfg, hidden)
        self.depthwise = Depthwise(hidden)
        self.depthwise_norm = build_norm(norm_cfg, hidden)
        self.project = Pointwise(hidden, width)
        self.project_norm = build_norm(norm_cfg, width)
        self.is_fused = False

    def forward(self, x: Tensor) -> Tensor:
        if self.is_fused and is_eager_cpu_inference(x):
            return in_strips(self._in_place, x, self.expand.out_channels, halo=1)
        x = activate_then(self.expand_norm, self.depthwise, self.expand(x))  # [B, hidden, H, W]
        return self.project_norm(activate_then(self.depthwise_norm, self.project, x))

    def _in_place(self, x: Tensor) -> Tensor:
        x = torch.ops.aten.gelu_(self.expand(x))
        x = self.depthwise(torch.addcmul(self.shift, x, self.scale, out=x))
        return self.project(torch.ops.aten.gelu_(x))

    def fuse(self) -> None:
        """`expand_norm` stays, since the convolution after it pads with zeros."""
        if merging.is_fixed(self.project_norm):
            merging.merge_norm_before(self.depthwise_norm, self.project)
            merging.merge_norm_after(self.project, self.project_norm)
            self.depthwise_norm, self.project_norm = nn.Identity(), nn.Identity()
            scale, shift = merging.scale_and_shift(self.expand_norm)
            self.register_buffer("scale", scale.to(self.expand.weight)[:, None, None])
            self.register_buffer("shift", shift.to(self.expand.weight)[:, None, None])
            self.is_fused = True
