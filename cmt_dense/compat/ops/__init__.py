"""The operators behind `mmcv._ext`, from torchvision and plain PyTorch.

They keep the compiled extension's signatures: most write into tensors that mmcv allocates.
Can go when mmcv has wheels for current PyTorch releases.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from cmt_dense.compat.ops import deformable, focal_loss, maps, regions, suppression
from cmt_dense.errors import MissingOperatorError

_OPERATORS: dict[str, Callable[..., Any]] = {
    "nms": suppression.nms,
    "softnms": suppression.soft_nms,
    "nms_match": suppression.nms_match,
    "roi_align_forward": regions.roi_align_forward,
    "roi_align_backward": regions.roi_align_backward,
    "deform_roi_pool_forward": regions.deformable_pool_forward,
    "deform_roi_pool_backward": regions.deformable_pool_backward,
    "sigmoid_focal_loss_forward": focal_loss.focal_loss_forward,
    "sigmoid_focal_loss_backward": focal_loss.focal_loss_backward,
    "deform_conv_forward": deformable.convolution_forward,
    "deform_conv_backward_input": deformable.convolution_backward_input,
    "deform_conv_backward_parameters": deformable.convolution_backward_weight,
    "modulated_deform_conv_forward": deformable.modulated_forward,
    "modulated_deform_conv_backward": deformable.modulated_backward,
    "ms_deform_attn_forward": deformable.attention_forward,
    "ms_deform_attn_backward": deformable.attention_backward,
    "carafe_forward": maps.carafe_forward,
    "carafe_backward": maps.carafe_backward,
    "masked_im2col_forward": maps.masked_columns,
    "masked_col2im_forward": maps.masked_pixels,
    "psamask_forward": maps.psa_mask_forward,
    "psamask_backward": maps.psa_mask_backward,
}


def find_operator(name: str) -> Callable[..., Any]:
    """Returns the named operator, or a stand-in that raises when it is called.

    mmcv looks up every operator as it is imported, so a missing one must not fail here.
    """

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise MissingOperatorError(name)

    return _OPERATORS.get(name, missing)
