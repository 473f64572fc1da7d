"""Lets mmdet paste the mask of a box that lies outside the image, as QueryInst's can.

On a CPU, it pastes only around the box, and fails if nothing is left of that. Can go when
`_do_paste_mask` checks for it.
"""

from functools import cache
from typing import Any

from torch import Tensor


@cache
def install() -> None:
    from mmdet.models.roi_heads.mask_heads import fcn_mask_head

    stock = fcn_mask_head._do_paste_mask

    def paste(
        masks: Tensor, boxes: Tensor, height: int, width: int, skip_empty: bool = True
    ) -> Any:
        if skip_empty:
            starts, ends = boxes[:, :2], boxes[:, 2:]
            is_inside = (starts < boxes.new_tensor([width, height])) & (ends > 0) & (starts <= ends)
            skip_empty = bool(is_inside.all())
        return stock(masks, boxes, height, width, skip_empty)

    fcn_mask_head._do_paste_mask = paste
