"""The operators behind `mmcv._ext`, from torchvision and plain PyTorch.

They keep the compiled extension's signatures: most write into tensors that mmcv allocates.
Can go when mmcv has wheels for current PyTorch releases.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from cmt_dense.compat.ops import deformable_attention, focal_loss, nms, roi_align
from cmt_dense.compat.ops.missing import MissingOperatorError

_OPERATORS: dict[str, Callable[..., Any]] = {
    "nms": nms.nms,
    "softnms": nms.soft_nms,
    "roi_align_forward": roi_align.forward,
    "roi_align_backward": roi_align.backward,
    "sigmoid_focal_loss_forward": focal_loss.forward,
    "sigmoid_focal_loss_backward": focal_loss.backward,
    "ms_deform_attn_forward": deformable_attention.forward,
    "ms_deform_attn_backward": deformable_attention.backward,
}


def find_operator(name: str) -> Callable[..., Any]:
    """mmcv looks up every operator at import, so a missing one may fail only when called."""

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise MissingOperatorError(name)

    return _OPERATORS.get(name, missing)
