"""Lets a run choose its device, and spares a GPU the waits that OpenMMLab causes."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
from mmengine.device import utils
from mmengine.logging import MessageHub
from torch import Tensor, nn

# The preprocessor's flag for swapping BGR and RGB: in mmengine and mmdet, mmseg, and mmpretrain.
SWAP_FLAGS = ("_channel_conversion", "channel_conversion", "to_rgb")

_MOST_UNREAD = 1000


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Makes mmengine use `device` inside the context.

    mmengine picks a device as it is imported, and has no setting for it. Can go when the Runner
    takes a device.
    """
    is_numbered = device.type == "cuda" and device.index is not None
    before = utils.DEVICE
    utils.DEVICE = device.type
    try:
        with torch.cuda.device(device) if is_numbered else nullcontext():
            yield
    finally:
        utils.DEVICE = before


def obstacle_to_cuda() -> str | None:
    """Returns why this PyTorch cannot use the machine's NVIDIA card, if there is one."""
    remedy = "Install a build that suits it, from https://pytorch.org/get-started/locally/"
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        built = [int(n) for n in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
        if built and 10 * major + minor < min(built):
            card = torch.cuda.get_device_name()
            return f"the {card} is older than any card that this PyTorch was built for. {remedy}"
        return None
    if "CUDA_VISIBLE_DEVICES" in os.environ or not _has_nvidia_card():
        return None
    if torch.version.cuda is None:
        return f"there is an NVIDIA card, but this PyTorch was built without CUDA. {remedy}"
    return (
        f"the NVIDIA driver does not work with this PyTorch's CUDA {torch.version.cuda}. {remedy}"
    )


@cache
def _has_nvidia_card() -> bool:
    with suppress(OSError, subprocess.SubprocessError):
        return b"GPU 0" in subprocess.check_output(["nvidia-smi", "-L"], timeout=10)
    return False


def send_without_waiting(preprocessor: Any) -> None:
    """Makes a preprocessor send a batch to the GPU without waiting for the previous step.

    OpenMMLab's preprocessors use a blocking copy. They also turn BGR into RGB with a list of
    indices, whose own copy blocks again. Can go when they all take `non_blocking` and use `flip`.
    """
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


def floats_of(scalars: Sequence[Tensor]) -> list[float]:
    """Returns scalar tensors as floats, waiting for the GPU only once."""
    return torch.stack([x.float().reshape(()) for x in scalars]).tolist() if scalars else []


class PatientHub(MessageHub):
    """A MessageHub that leaves a step's losses on the GPU until something reads them.

    mmengine fetches each loss as it is logged, so the next step cannot be queued until this one
    has ended. Can go when its MessageHub keeps tensors.
    """

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, **options)
        self._unread: list[tuple[str, Any, int, bool]] = []
        self._unread_keys: set[str] = set()

    def update_scalar(self, key: str, value: Any, count: int = 1, resumed: bool = True) -> None:
        if _is_remote(value):
            value = value.detach().clone()  # its owner may change it in place
        elif key not in self._unread_keys:
            return super().update_scalar(key, value, count, resumed)
        self._unread.append((key, value, count, resumed))
        self._unread_keys.add(key)
        if len(self._unread) >= _MOST_UNREAD:
            self._read()

    @property
    def log_scalars(self) -> Any:
        self._read()
        return super().log_scalars

    def get_scalar(self, key: str) -> Any:
        # The timer reads its own scalar at every step, which must not fetch the losses.
        if key in self._log_scalars and key not in self._unread_keys:
            return self._log_scalars[key]
        return super().get_scalar(key)

    def state_dict(self) -> dict[str, Any]:
        self._read()
        return super().state_dict()

    def _read(self) -> None:
        unread = self._unread
        self._unread = []
        self._unread_keys = set()
        fetched = iter(floats_of([row[1] for row in unread if _is_remote(row[1])]))
        for key, value, *rest in unread:
            super().update_scalar(key, next(fetched) if _is_remote(value) else value, *rest)


# Share the registry of instances, so that `MessageHub.get_current_instance` finds a PatientHub.
PatientHub._instance_dict = MessageHub._instance_dict


def log_norm_unread(wrapper: Any) -> None:
    """Makes an OptimWrapper that clips gradients log their norm without fetching it.

    Can go together with `PatientHub`.
    """
    if (clip := getattr(wrapper, "clip_func", None)) is None:
        return

    def clip_and_log(*args: Any, **options: Any) -> None:
        if (norm := clip(*args, **options)) is not None:
            wrapper.message_hub.update_scalar(f"train/{wrapper.grad_name}", norm)

    wrapper.clip_func = clip_and_log


def _is_remote(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu
