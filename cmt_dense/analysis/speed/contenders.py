"""Builds the models of a benchmark, and wraps each as one step to time."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from io import BytesIO
from typing import Any

import torch
import torch.nn.functional as F

from cmt_dense.analysis.speed.naive import NaiveCMT
from cmt_dense.analysis.speed.settings import Settings, peer_of
from cmt_dense.models import CMT, VARIANTS

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, None: None}
_PRODUCT_SIDE = {"cpu": 2048, "cuda": 8192}
_OBJECTS = 7  # in an image, as in COCO on average

Step = Callable[[], Any]


def build(name: str, settings: Settings) -> Any:
    # Imported for every model, so that loading mmdet never counts as a model's extra memory.
    from cmt_dense.analysis.speed import peers

    is_training = settings.mode == "train"
    peer = peer_of(name)
    if peer is None:
        max_keys = None if name == "all-keys" else settings.max_keys
        backbone: Any = CMT(settings.arch, with_cp=name == "with-cp", max_keys=max_keys)
        widths: Sequence[int] = VARIANTS[settings.arch].widths
    else:
        backbone = peers.stock_peer(peer)
        widths = peers.WIDTHS[peer]
    backbone.norm_eval = settings.detector  # as in the COCO configs
    backbone.train(is_training)
    if name == "naive":
        backbone = NaiveCMT(backbone)
    elif peer is not None and not name.endswith("-stock"):
        peers.tuned(backbone)
    elif peer is None and not is_training and name != "unfused" and not is_exported(name):
        backbone.fuse()
    return _in_retinanet(backbone, widths).train(is_training) if settings.detector else backbone


def _in_retinanet(backbone: Any, widths: Sequence[int]) -> Any:
    from cmt_dense.tasks.building import build_model, quietly
    from cmt_dense.tasks.setup import load_config

    cfg = load_config("retinanet_cmt_s_coco", {"model.neck.in_channels": list(widths)})
    cfg.model.backbone = {"type": torch.nn.Identity}
    detector = build_model(cfg)
    with quietly():
        detector.bbox_head.init_weights()
    detector.backbone = backbone
    return detector


def model_step(name: str, settings: Settings) -> Step:
    model = build(name, settings).to(settings.device)
    if settings.compile:
        getattr(model, "backbone", model).compile()
    step = (_detector_step if settings.detector else _backbone_step)(model, settings)
    return torch.set_grad_enabled(settings.mode == "train")(step)


def _backbone_step(backbone: Any, settings: Settings) -> Step:
    images = random_images(settings)

    def step() -> None:
        backbone.zero_grad()
        with autocast(settings):
            maps = backbone(images)
        if settings.mode == "train":
            torch.stack([level.float().square().mean() for level in maps]).sum().backward()

    return step


def _detector_step(detector: Any, settings: Settings) -> Step:
    """Returns a step that predicts boxes or, in training, computes the losses and runs AdamW."""
    from mmdet.testing import demo_mm_inputs

    count = settings.batch_size
    (width, height) = settings.image_size
    batch = demo_mm_inputs(count, [[3, height, width]] * count, [_OBJECTS] * count)
    optimizer = torch.optim.AdamW(detector.parameters(), 1e-6)

    def step() -> None:
        with autocast(settings):
            if settings.mode != "train":
                detector.test_step(batch)
                return
            losses = detector(**detector.data_preprocessor(batch, True), mode="loss")
        detector.parse_losses(losses)[0].backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def is_exported(name: str) -> bool:
    return name.endswith(("onnx", "openvino"))


def onnx_file(name: str, settings: Settings) -> bytes:
    """Returns the backbone as `export` writes it: for any image size or, if portable, for one."""
    from cmt_dense.inference.export.as_onnx import quantized
    from cmt_dense.inference.export.operators import trace
    from cmt_dense.inference.export.portable import portable_graph

    backbone = build(name, settings)
    if name.endswith(("portable-onnx", "openvino")):
        model = portable_graph(backbone, settings.image_size, settings.batch_size, [])
        return model.SerializeToString()
    example = torch.zeros(settings.batch_size, 3, 96, 128)
    axes = {2: "height", 3: "width"}
    model = trace(backbone, example, {"images": axes}, {})
    if name.startswith("int8"):
        model = quantized(model, [{"images": example.normal_().numpy()}])
    return model.SerializeToString()


def onnx_step(name: str, file: bytes, settings: Settings) -> Step:
    from cmt_dense.inference.onnx_model import open_session

    inputs = {"images": random_images(settings).numpy()}
    if name.endswith("openvino"):
        return partial(in_openvino(file, settings.threads), inputs)
    return partial(open_session(file, settings.threads).run, None, inputs)


def in_openvino(file: bytes, threads: int) -> Any:
    """Compiles an ONNX model in OpenVINO, in float32 even where it would choose bfloat16."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)  # or importing it would report to its makers
    core = import_module("openvino").Core()
    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    options |= {"ENABLE_CPU_PINNING": False}  # as no other model pins its threads
    return core.compile_model(core.read_model(BytesIO(file)), "CPU", options)


def product_steps(settings: Settings) -> tuple[int, list[Step]]:
    """Returns the MACs of one large matrix product, and steps that run it in two libraries."""
    side = _PRODUCT_SIDE[settings.device]
    a, b = torch.randn(2, side, side, device=settings.device, dtype=_DTYPES[settings.amp])
    as_map = a[None, None].permute(0, 3, 1, 2)
    return side**3, [
        partial(F.linear, a, b),
        partial(F.conv2d, as_map, b[..., None, None], dilation=2),
    ]


def random_images(settings: Settings) -> torch.Tensor:
    width, height = settings.image_size
    return torch.randn(settings.batch_size, 3, height, width, device=settings.device)


def autocast(settings: Settings) -> torch.autocast:
    return torch.autocast(settings.device, _DTYPES[settings.amp], settings.amp is not None)
