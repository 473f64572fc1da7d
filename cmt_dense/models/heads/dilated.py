"""The dilated-convolution head."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from mmengine.registry import MODELS
from torch import Tensor, nn

from cmt_dense.errors import UserError
from cmt_dense.models.heads.top_down import TopDownHead


@MODELS.register_module()
class DilatedConvHead(TopDownHead):
    """Gathers context at stride 16 with a chain of dilated convolutions, then adds the fine levels.

    Args:
        in_channels: The width of each level, finest first.
        channels: The head's own width.
        dilations: The chain's rates. It reaches `sum(dilations)` cells each way; the default
            spans the 32×32 map of a 512×512 crop.
        upsample: "bilinear", or "transposed" for the learned upsampling of `TransposedConvHead`.
        **options: `num_classes`, and the other arguments of every mmseg head.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        channels: int = 256,
        *,
        dilations: Sequence[int] = (1, 2, 4, 8),
        upsample: str = "bilinear",
        **options: Any,
    ) -> None:
        _check_no_holes(dilations)
        super().__init__(in_channels, channels, upsample=upsample, **options)
        # The first mixer on the way down sees the two coarsest levels, joined.
        blocks = (self.conv_block(channels, 3, rate) for rate in dilations)
        self.mixers[-1] = DilatedContext(blocks, max(dilations))


class DilatedContext(nn.Module):
    """Each block adds to the map, so that the result mixes every reach from none to the longest."""

    def __init__(self, blocks: Iterable[nn.Module], largest_rate: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.largest_rate = largest_rate

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.largest_rate >= max(2, *x.shape[2:]):
            warnings.warn(
                f"DilatedConvHead: a rate of {self.largest_rate} reaches only padding on a map of "
                f"{x.shape[2]}×{x.shape[3]}. Shorten `dilations`, or train on larger crops.",
                stacklevel=1,
            )
        for block in self.blocks:
            x = x + block(x)
        return x


def _check_no_holes(dilations: Sequence[int]) -> None:
    is_list = isinstance(dilations, Sequence) and dilations
    if not is_list or not all(isinstance(rate, int) and rate > 0 for rate in dilations):
        raise UserError(f"DilatedConvHead: dilations must be positive integers, not {dilations!r}")
    reach = 0
    for rate in sorted(dilations):
        # Three copies of the field so far, `rate` apart, must touch.
        if rate > 2 * reach + 1:
            raise UserError(
                f"DilatedConvHead: dilations {tuple(dilations)} leave holes in the receptive "
                f"field. {rate} can be at most {2 * reach + 1}: twice the smaller rates' sum, "
                "plus one"
            )
        reach += rate
