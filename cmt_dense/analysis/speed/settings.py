"""The settings of a benchmark, and the models that CMT can be compared with."""

from collections.abc import Sequence
from dataclasses import dataclass

from cmt_dense.models.variants import VARIANTS
from cmt_dense.options.declaring import flag, switch
from cmt_dense.options.values import positive_int

PEERS = ("pvtv2-b2", "swin-t", "resnet-50")
_BOTH = ("inference", "train")
# The models that `--against` takes, and the modes that each applies to.
RIVALS = {
    "naive": _BOTH,
    "plain": _BOTH,
    "all-keys": _BOTH,
    "unfused": ("inference",),
    "with-cp": ("train",),
    "onnx": ("inference",),
    "int8-onnx": ("inference",),
    "portable-onnx": ("inference",),
    "openvino": ("inference",),
    **dict.fromkeys(PEERS, _BOTH),
    **{f"{peer}-stock": _BOTH for peer in PEERS},
    "pvtv2-b2-onnx": ("inference",),
    "pvtv2-b2-openvino": ("inference",),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    arch: str = flag("the variant of CMT", default="s", choices=list(VARIANTS))
    max_keys: int | None = flag("pools CMT's keys; by default, all stay", "N", positive_int)
    image_size: Sequence[int] = (1344, 800)  # width, height
    batch_size: int = flag("by default, 1", "N", positive_int, default=1)
    mode: str = "inference"  # or "train"
    detector: bool = switch("time whole RetinaNets")
    compile: bool = switch("torch.compile every backbone")
    device: str = flag("by default, cpu", default="cpu", choices=["cpu", "cuda"])
    amp: str | None = flag("by default, float32", choices=["fp16", "bf16"])
    threads: int = flag("by default, 1", "N", positive_int, default=1)
    repeats: int = flag("by default, 3", "N", positive_int, default=3)


def peer_of(name: str) -> str | None:
    return next((peer for peer in PEERS if name.startswith(peer)), None)
