"""The inverted residual feed-forward network."""

from torch import Tensor, nn

from cmt_dense.models import merging
from cmt_dense.models.layers import (
    Depthwise,
    NormConfig,
    Pointwise,
    build_norm,
    in_strips,
    is_eager_cpu_inference,
)
from cmt_dense.models.recompute import activate_then


class IRFFN(nn.Module):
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
            return in_strips(self._transform, x, self.expand.out_channels, halo=1)
        return self._transform(x)

    def _transform(self, x: Tensor) -> Tensor:
        x = activate_then(self.expand_norm, self.depthwise, self.expand(x))  # [B, hidden, H, W]
        return self.project_norm(activate_then(self.depthwise_norm, self.project, x))

    def fuse(self) -> None:
        """`expand_norm` stays, since the convolution after it pads with zeros."""
        if merging.is_fixed(self.project_norm):
            merging.merge_norm_before(self.depthwise_norm, self.project)
            merging.merge_norm_after(self.project, self.project_norm)
            self.depthwise_norm, self.project_norm = nn.Identity(), nn.Identity()
            self.is_fused = True
