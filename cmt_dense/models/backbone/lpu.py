"""The local perception unit."""

from cmt_dense.models.layers import Depthwise


class LPU(Depthwise):
    """x + a depthwise 3×3 convolution of x."""
