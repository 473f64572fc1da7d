"""What a benchmark can be asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

PEERS = ("pvtv2-b2", "swin-t", "resnet-50")
# Each with the modes that it applies to.
_BOTH = ("inference", "train")
RIVALS = {
    "naive": _BOTH,
    "unfused": ("inference",),
    "with-cp": ("train",),
    "onnx": ("inference",),
    "int8-onnx": ("inference",),
    **dict.fromkeys(PEERS, _BOTH),
    **{f"{peer}-stock": _BOTH for peer in PEERS},
    "pvtv2-b2-onnx": ("inference",),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    arch: str = "s"
    image_size: Sequence[int] = (1344, 800)  # width, height
    batch_size: int = 1
    mode: str = "inference"  # or "train"
    detector: bool = False  # RetinaNet around each backbone
    compile: bool = False
    device: str = "cpu"
    amp: str | None = None
    threads: int = 1
    repeats: int = 3


def peer_of(name: str) -> str | None:
    return next((peer for peer in PEERS if name.startswith(peer)), None)
