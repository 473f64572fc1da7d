"""Runs the layers that one image passes at inference, whatever the kind of model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cmt_dense.data.media.header import Size

_PLAIN_ROI_HEADS = ("StandardRoIHead", "CascadeRoIHead")


def run_inference(model: Any, size: Size, device: str) -> list[str]:
    """On a blank image. Returns what it assumed where the work depends on the image."""
    width, height = size
    images = torch.zeros(1, _input_channels(model), height, width, device=device)
    shapes = ("ori_shape", "img_shape", "pad_shape", "batch_input_shape")
    meta = {**dict.fromkeys(shapes, (height, width)), "scale_factor": (1.0, 1.0)}
    if hasattr(model, "encode_decode"):
        model.encode_decode(images, [meta])
    elif hasattr(model, "roi_head"):
        return _run_two_stages(model, images, meta)
    elif hasattr(model, "with_bbox"):
        model(images, _samples(meta), mode="tensor")
    else:
        model(images)
    return []


def _input_channels(model: Any) -> int:
    backbone = getattr(model, "backbone", model)
    return next((m.in_channels for m in backbone.modules() if isinstance(m, nn.Conv2d)), 3)


def _samples(meta: dict[str, Any]) -> list[Any]:
    from mmdet.structures import DetDataSample  # a backbone alone needs no mmdet

    return [DetDataSample(metainfo=meta)]


def _run_two_stages(model: Any, images: Tensor, meta: dict[str, Any]) -> list[str]:
    heads, limits = model.roi_head, model.test_cfg
    if type(heads).__name__ not in _PLAIN_ROI_HEADS or not model.with_rpn:
        if heads.test_cfg:
            heads.test_cfg = type(heads.test_cfg)(heads.test_cfg, score_thr=-1)
        model(images, _samples(meta), mode="predict")
        return ["roi_head depends on the image, and is counted on all that a blank one proposes."]
    model.rpn_head(model.extract_feat(images))
    boxes, masks = limits["rpn"]["max_per_img"], limits["rcnn"]["max_per_img"]
    _run_on_regions(heads, heads.bbox_head, heads.bbox_roi_extractor, boxes, images)
    counted = f"{boxes:,} proposals"
    if heads.with_mask:
        _run_on_regions(heads, heads.mask_head, heads.mask_roi_extractor, masks, images)
        counted += f" and {masks:,} masks"
    return [f"roi_head depends on the image, and is counted at the config's most: {counted}."]


def _run_on_regions(roi_head: Any, heads: Any, extractors: Any, count: int, like: Tensor) -> None:
    for head, extractor in zip(_stages(heads), _stages(extractors), strict=True):
        regions = like.new_zeros(
            count, extractor.out_channels, *extractor.roi_layers[0].output_size
        )
        head(roi_head.shared_head(regions) if roi_head.with_shared_head else regions)


def _stages(part: Any) -> Sequence[Any]:
    return list(part) if isinstance(part, nn.ModuleList) else [part]
