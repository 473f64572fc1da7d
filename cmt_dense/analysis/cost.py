"""Counts parameters and multiply-accumulates (MACs).

The count is of the architecture: convolutions, linear layers and attention's two products, in
the naive form. It runs on tensors without storage, so any size is quick.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import torch
from mmdet.registry import MODELS
from mmengine.registry import DefaultScope
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from cmt_dense.analysis.naive import NaiveCMT
from cmt_dense.engine.config_tree import load_config
from cmt_dense.models import CMT


@dataclass(frozen=True)
class Cost:
    parameters: int
    macs: int
    attention_macs: int  # the part of `macs` in q·k and weights·v


def backbone_cost(backbone: CMT, image_size: Sequence[int]) -> Cost:
    """`image_size` is (width, height)."""
    with FlopCounterMode(display=False) as counter:
        _features(deepcopy(backbone).to("meta").eval(), image_size)
    return _cost(backbone, counter)


def detector_cost(config: str | Path, image_size: Sequence[int] = (1280, 800)) -> Cost:
    """For RetinaNet or Mask R-CNN, at the most proposals and detections that the config keeps."""
    cfg = load_config(config)
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(cfg.model).to("meta").eval()
    with FlopCounterMode(display=False) as counter:
        pyramid = model.neck(_features(model.backbone, image_size))
        if hasattr(model, "roi_head"):
            model.rpn_head(pyramid)
            heads, limits = model.roi_head, cfg.model.test_cfg
            for head, extractor, rois in (
                (heads.bbox_head, heads.bbox_roi_extractor, limits.rpn.max_per_img),
                (heads.mask_head, heads.mask_roi_extractor, limits.rcnn.max_per_img),
            ):
                size = extractor.roi_layers[0].output_size
                head(torch.empty(rois, extractor.out_channels, *size, device="meta"))
        else:
            model.bbox_head(pyramid)
    return _cost(model, counter)


def _features(backbone: CMT, image_size: Sequence[int]) -> tuple[torch.Tensor, ...]:
    width, height = image_size
    return NaiveCMT(backbone)(torch.empty(1, backbone.in_channels, height, width, device="meta"))


def _cost(model: nn.Module, counter: FlopCounterMode) -> Cost:
    # Only attention multiplies batches of matrices. PyTorch counts two FLOPs to a MAC.
    attention = counter.get_flop_counts()["Global"][torch.ops.aten.bmm]
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return Cost(parameters, counter.get_total_flops() // 2, attention // 2)
