"""The inverted residual feed-forward network, and the plain one that it replaces."""

import torch
from torch import Tensor, nn

from cmt_dense.kernels import irffn, linear
from cmt_dense.kernels.batch_norm import Norm
from cmt_dense.kernels.calling import takes
from cmt_dense.models.backbone import norms
from cmt_dense.models.backbone.norms import (
    is_fixed,
    merge_norm_after,
    merge_norm_before,
    scale_and_shift,
)
from cmt_dense.models.backbone.recompute import activate_then
from cmt_dense.models.layers import (
    Depthwise,
    NormConfig,
    Pointwise,
    as_map,
    as_tokens,
    build_norm,
    in_strips,
    is_eager_cpu_inference,
    is_stock,
    mixed,
)

_NATIVE_ROOM = 2.5  # the native kernel reads a wide map only once, so its strips can be taller


class IRFFN(nn.Module):
    scale: Tensor  # with `shift`, this is `expand_norm` as an affine map; `fuse` sets both
    shift: Tensor

    def __init__(
        self, width: int, ratio: float, norm_cfg: NormConfig, has_shortcut: bool = True
    ) -> None:
        super().__init__()
        hidden = int(width * ratio)
        self.expand = Pointwise(width, hidden)
        self.expand_norm = build_norm(norm_cfg, hidden)
        self.depthwise = Depthwise(hidden, has_shortcut)
        self.depthwise_norm = build_norm(norm_cfg, hidden)
        self.project = Pointwise(hidden, width)
        self.project_norm = build_norm(norm_cfg, width)
        self.is_fused = False

    def forward(self, x: Tensor) -> Tensor:
        is_native = self._is_native(x)
        use_strips = self.is_fused and is_eager_cpu_inference(x)
        if not (is_native or use_strips):
            # The paper's form. activate_then(norm, layer, x) is layer(norm(gelu(x))).
            x = self.expand(x)  # [B, hidden, H, W]
            x = activate_then(self.expand_norm, self.depthwise, x)
            x = activate_then(self.depthwise_norm, self.project, x)
            return self.project_norm(x)

        # The remaining paths compute the same thing faster on a CPU.
        if not use_strips:
            return norms.normalized(self.project_norm, self._natively(x))
        hidden = self.expand.out_channels
        if is_native:
            return in_strips(self._natively, x, hidden, halo=1, room=_NATIVE_ROOM)
        return in_strips(self._in_place, x, hidden, halo=1)

    def _is_native(self, x: Tensor) -> bool:
        return (
            takes(x)
            and is_stock(self.depthwise, Depthwise)
            and is_stock(self.expand, Pointwise)
            and is_stock(self.project, Pointwise)
            and norms.is_native(self.expand_norm, x)
            and (self.is_fused or norms.is_native(self.depthwise_norm, x))
        )

    def _natively(self, x: Tensor) -> Tensor:
        """Runs every layer but the last norm in the native kernels."""
        if self.is_fused:
            zeros = torch.zeros_like(self.expand.bias)
            ones = torch.ones_like(self.expand.bias)
            second = Norm(ones, zeros, torch.stack([zeros, ones]), 0.0)
        else:
            second = norms.for_kernel(self.depthwise_norm)
        out, *statistics = irffn.native(
            linear.native(as_tokens(x), self.expand.weight.flatten(1), self.expand.bias),
            norms.for_kernel(self.expand_norm),
            (self.depthwise.beside_shortcut(), self.depthwise.bias),
            second,
            (self.project.weight.flatten(1), self.project.bias),
        )
        if not self.is_fused:
            norms.track(self.expand_norm, statistics[0], x)
            norms.track(self.depthwise_norm, statistics[1], x)
        return as_map(out)

    def _in_place(self, x: Tensor) -> Tensor:
        x = torch.ops.aten.gelu_(self.expand(x))
        x = self.depthwise(torch.addcmul(self.shift, x, self.scale, out=x))
        return self.project(torch.ops.aten.gelu_(x))

    def fuse(self) -> None:
        """Merges the last two norms into the projection, for inference.

        `expand_norm` cannot be merged, because the convolution after it pads with zeros.
        """
        if is_fixed(self.project_norm):
            merge_norm_before(self.depthwise_norm, self.project)
            merge_norm_after(self.project, self.project_norm)
            self.depthwise_norm = nn.Identity()
            self.project_norm = nn.Identity()
            scale, shift = scale_and_shift(self.expand_norm)
            self.register_buffer("scale", scale.to(self.expand.weight)[:, None, None])
            self.register_buffer("shift", shift.to(self.expand.weight)[:, None, None])
            self.is_fused = True


class PlainFFN(nn.Module):
    """A transformer's usual two layers, for the paper's ablation."""

    def __init__(self, width: int, ratio: float) -> None:
        super().__init__()
        self.expand = nn.Linear(width, int(width * ratio))
        self.act = nn.GELU()
        self.project = nn.Linear(int(width * ratio), width)

    def forward(self, x: Tensor) -> Tensor:
        return as_map(mixed(self.project, self.act(mixed(self.expand, as_tokens(x)))))
