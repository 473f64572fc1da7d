"""The local perception unit."""

from torch import Tensor, nn


class LPU(nn.Conv2d):
    """x + a depthwise 3×3 convolution of x."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)
