"""The transposed-convolution head."""

from collections.abc import Sequence
from typing import Any

from mmengine.registry import MODELS

from cmt_dense.models.heads.top_down import TopDownHead


@MODELS.register_module()
class TransposedConvHead(TopDownHead):
    """Climbs from stride 32 to stride 4 by learned upsampling, joining each level on the way.

    Args:
        in_channels: The width of each level, finest first.
        channels: The head's own width.
        **options: `num_classes`, and the other arguments of every mmseg head.
    """

    def __init__(self, in_channels: Sequence[int], channels: int = 256, **options: Any) -> None:
        super().__init__(in_channels, channels, upsample="transposed", **options)
