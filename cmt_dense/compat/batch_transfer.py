"""Sends a training batch to the GPU without waiting for the step before it.

OpenMMLab's preprocessors copy with a wait, and turn BGR into RGB with a list of indices, whose own
copy waits again. Can go when they all take `non_blocking`, and flip the channels.
"""

from typing import Any

from torch import Tensor, nn

# mmengine and mmdet, mmseg, and mmpretrain each have a name for it.
SWAP_FLAGS = ("_channel_conversion", "channel_conversion", "to_rgb")


def send_without_waiting(preprocessor: Any) -> None:
    preprocessor._non_blocking = True
    if flag := next((flag for flag in SWAP_FLAGS if vars(preprocessor).get(flag)), None):
        preprocessor.register_forward_pre_hook(lambda *call: _flip(flag, *call))
        preprocessor.register_forward_hook(
            lambda module, *_: setattr(module, flag, True), always_call=True
        )


def _flip(flag: str, preprocessor: nn.Module, arguments: tuple[Any, ...]) -> Any:
    batch, *rest = arguments or (None,)
    images = batch.get("inputs") if isinstance(batch, dict) else None
    if images is None or not all(isinstance(i, Tensor) and i.shape[:-2] == (3,) for i in images):
        return None
    images = preprocessor.cast_data(images)  # type: ignore[operator]
    flipped = images.flip(1) if isinstance(images, Tensor) else [image.flip(0) for image in images]
    setattr(preprocessor, flag, False)
    return ({**batch, "inputs": flipped}, *rest)
