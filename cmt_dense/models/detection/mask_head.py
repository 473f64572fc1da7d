"""`LightHead`, with a mask for each box."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox2roi
from mmdet.structures.mask import mask_target
from mmengine.config import ConfigDict
from torch import Tensor

from cmt_dense.models.detection.head import LightHead

_SLIP = 0.08  # of a box's side: the deviation of each edge in training


class LightMaskHead(LightHead):
    """Draws masks as Mask R-CNN does, with mmdet's `mask_roi_extractor` and `mask_head`.

    They learn from the labels' own boxes, moved a little, so they need not wait for good boxes.
    At most `most_masks` objects of an image are taken, which bounds the time of a crowded one.
    """

    _FRESH_LAYERS = ("to_scores", "mask_head")

    def __init__(
        self,
        *args: Any,
        mask_roi_extractor: Mapping[str, Any],
        mask_head: Mapping[str, Any],
        most_masks: int = 6,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self.most_masks = most_masks
        self.mask_roi_extractor = MODELS.build(dict(mask_roi_extractor))
        self.mask_head = MODELS.build(dict(mask_head))

    def init_weights(self) -> None:
        super().init_weights()
        self.mask_head.init_weights()

    def loss(self, levels: Sequence[Tensor], samples: Sequence[Any]) -> dict[str, Tensor]:
        truths = [sample.gt_instances for sample in samples]
        rows = [torch.randperm(len(each))[: self.most_masks] for each in truths]
        boxes = [
            _slipped(each.bboxes[n], sample.img_shape)
            for each, n, sample in zip(truths, rows, samples, strict=True)
        ]
        logits = self._mask_logits(levels, boxes).float()
        size = ConfigDict(mask_size=logits.shape[-1])
        targets = mask_target(boxes, rows, [each.masks for each in truths], size)
        wrong = F.binary_cross_entropy_with_logits(logits[:, 0], targets, reduction="sum")
        return super().loss(levels, samples) | {"loss_mask": wrong / max(1, targets.numel())}

    def predict(
        self, levels: Sequence[Tensor], samples: Sequence[Any], rescale: bool = False
    ) -> Any:
        found = super().predict(levels, samples)
        logits = self._mask_logits(levels, [each.bboxes for each in found])
        by_image, facts = logits.split(list(map(len, found))), [x.metainfo for x in samples]
        return self.mask_head.predict_by_feat(by_image, found, facts, self.test_cfg, rescale)

    def _mask_logits(self, levels: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        extractor = self.mask_roi_extractor
        return self.mask_head(extractor(levels[: extractor.num_inputs], bbox2roi(boxes)))


def _slipped(boxes: Tensor, shape: Sequence[int]) -> Tensor:
    """Kept inside the image, as mmdet keeps the boxes of the targets."""
    sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    moved = boxes + torch.randn_like(boxes) * sides * _SLIP
    return moved.clamp(min=0).minimum(boxes.new_tensor([shape[1], shape[0]] * 2))
