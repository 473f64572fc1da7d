"""One image through the model, with its result at the image's own size."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cmt_dense.data.predictions import Classification, Detections, Segmentation
from cmt_dense.engine.max_objects import most_kept
from cmt_dense.inference.trained import Batch, TrainedModel

Scale = tuple[float, float]

# mmseg enlarges every class's logits to the image's size, and mmdet every object's mask.
_MOST_LOGITS = 2**27
_MOST_MASK_PIXELS = 2**31


def classify(trained: TrainedModel, image: np.ndarray) -> Classification:
    sample = _run(trained, trained.prepare(image))
    return Classification(trained.classes, sample.pred_score.float().cpu().numpy())


def detect(trained: TrainedModel, image: np.ndarray, scale: Scale | None = None) -> Detections:
    batch, (height, width) = trained.prepare(image, scale), image.shape[:2]
    pixels = width * height * most_kept(trained.cfg) if trained.task == "instance" else 0
    if pixels <= _MOST_MASK_PIXELS:
        return Detections.of(_run(trained, batch).pred_instances, (width, height), trained.classes)
    shrink = math.sqrt(_MOST_MASK_PIXELS / 8 / pixels)
    size = (max(1, round(width * shrink)), max(1, round(height * shrink)))
    (sample,) = batch["data_samples"]
    x, y = sample.scale_factor
    factor = (x * width / size[0], y * height / size[1])
    sample.set_metainfo({"ori_shape": size[::-1], "scale_factor": factor})
    found = Detections.of(_run(trained, batch).pred_instances, size, trained.classes)
    return found.resized((width, height))


def segment(trained: TrainedModel, image: np.ndarray, scale: Scale | None = None) -> Segmentation:
    return Segmentation(trained.classes, label_pixels(trained, image, scale)[0])


def label_pixels(
    trained: TrainedModel, image: np.ndarray, scale: Scale | None = None, rated: bool = False
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each pixel's label and, if `rated`, that label's probability."""
    batch, shape = trained.prepare(image, scale), image.shape[:2]
    dtype = np.min_scalar_type(len(trained.classes))
    is_huge = len(trained.classes) * shape[0] * shape[1] > _MOST_LOGITS
    if is_huge:
        batch["data_samples"][0].set_metainfo({"ori_shape": batch["inputs"][0].shape[1:]})
    logits = _run(trained, batch).seg_logits.data.float()
    if len(logits) == 1:  # of a binary head, whose probability this already is
        logits = torch.cat([torch.full_like(logits, trained.model.decode_head.threshold), logits])
    best = _enlarged(logits[0], shape).clone()
    labels = torch.zeros(
        shape, dtype=torch.uint8 if dtype == np.uint8 else torch.int16, device=best.device
    )
    for label in range(1, len(logits)):
        plane = _enlarged(logits[label], shape)
        labels.masked_fill_(plane > best, label)
        torch.maximum(best, plane, out=best)
    chances = _enlarged(logits.softmax(dim=0).amax(dim=0), shape).cpu().numpy() if rated else None
    return labels.cpu().numpy().astype(dtype, copy=False), chances


def _enlarged(plane: Tensor, shape: tuple[int, ...]) -> Tensor:
    return (
        plane
        if plane.shape == shape
        else F.interpolate(plane[None, None], shape, mode="bilinear")[0, 0]
    )


def _run(trained: TrainedModel, batch: Batch) -> Any:
    with torch.no_grad():
        return trained.model.test_step(batch)[0]
