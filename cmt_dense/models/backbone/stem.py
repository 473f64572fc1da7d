"""The convolutional stem, at stride 2, and the patches that it replaces."""

from collections import OrderedDict

from torch import Tensor, nn

from cmt_dense.models.backbone.norms import is_fixed, normalized
from cmt_dense.models.backbone.recompute import activate_then
from cmt_dense.models.layers import (
    NormConfig,
    build_norm,
    in_strips,
    is_eager_cpu_inference,
    is_stock,
)


class Stem(nn.Sequential):
    def __init__(self, in_channels: int, width: int, norm_cfg: NormConfig) -> None:
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for number, (channels, stride) in enumerate([(in_channels, 2), (width, 1), (width, 1)], 1):
            layers[f"conv{number}"] = nn.Conv2d(channels, width, 3, stride, padding=1)
            layers[f"act{number}"] = nn.GELU()
            layers[f"norm{number}"] = build_norm(norm_cfg, width)
        super().__init__(layers)

    def forward(self, x: Tensor) -> Tensor:
        conv1, act1, norm1, conv2, act2, norm2, conv3, act3, norm3 = self
        if not all(is_stock(act, nn.GELU) for act in (act1, act2, act3)):
            return super().forward(x)  # the faster form would skip a user's layer or hook

        def rest(x: Tensor) -> Tensor:
            x = activate_then(norm2, conv3, activate_then(norm1, conv2, x))
            return normalized(norm3, x, True)

        x = conv1(x)
        if is_fixed(norm1) and not norm1.training and is_eager_cpu_inference(x):
            return in_strips(rest, x, x.shape[1], halo=2)
        return rest(x)


class PatchStem(nn.Sequential):
    """A transformer's usual 4×4 patches, for the paper's ablation. It ends at stride 4."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__(OrderedDict(conv1=nn.Conv2d(in_channels, width, 4, stride=4)))
