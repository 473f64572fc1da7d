"""Lets a batch of one image through a pooled branch, as in PSPNet, UPerNet and DeepLab.

Such a batch gives BatchNorm one value per channel, which PyTorch refuses. Can go when mmseg's
pooled branches cope with it.
"""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def tolerate_lone_values(model: nn.Module) -> None:
    """Such a batch is then normalised by the running statistics."""
    for norm in model.modules():
        # SyncBatchNorm has the other devices' values too.
        if isinstance(norm, _BatchNorm) and not isinstance(norm, nn.SyncBatchNorm):
            norm.register_forward_pre_hook(_pause)
            norm.register_forward_hook(_resume, always_call=True)


def _pause(norm: _BatchNorm, inputs: tuple[Tensor, ...]) -> None:
    if norm.training and inputs[0].numel() == norm.num_features:
        vars(norm).update(training=False, _paused=True)


def _resume(norm: _BatchNorm, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    if vars(norm).pop("_paused", False):
        norm.training = True
