"""Keeps RoIs in float32 under mixed precision.

mmdet casts RoIs to the features' type, and bfloat16 turns a coordinate of 1300 into 1296.
Can go when SingleRoIExtractor leaves the RoIs' type alone.
"""

from collections.abc import Sequence

from mmdet.models.roi_heads import SingleRoIExtractor
from torch import Tensor


class Float32RoIExtractor(SingleRoIExtractor):
    """mmdet's extractor, with the features in float32 so that the boxes stay exact."""

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        return super().forward([feat.float() for feat in feats], rois, roi_scale_factor)
