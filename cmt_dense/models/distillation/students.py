"""The models of the two stages of pretraining."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmdet.models.detectors import RTMDet
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor

from cmt_dense.models.distillation.loss import FeatureLoss


class Distiller(BaseModel):
    """A backbone that learns from a teacher alone. `distillation` has `FeatureLoss`'s options."""

    def __init__(
        self, backbone: Mapping[str, Any], distillation: Mapping[str, Any], data_preprocessor: Any
    ) -> None:
        super().__init__(data_preprocessor)
        self.backbone = MODELS.build(dict(backbone))
        self.distillation = _loss_for(self.backbone, distillation)

    def forward(self, inputs: Tensor, data_samples: Any = None, mode: str = "loss") -> Any:
        return self.distillation(inputs, self.backbone(inputs))


class DistilledDetector(RTMDet):
    """A detector whose backbone also learns from a teacher, in the same pass."""

    def __init__(self, *args: Any, distillation: Mapping[str, Any], **options: Any) -> None:
        super().__init__(*args, **options)
        self.distillation = _loss_for(self.backbone, distillation)

    def loss(self, batch_inputs: Tensor, batch_data_samples: Sequence[Any]) -> dict[str, Tensor]:
        maps = self.backbone(batch_inputs)
        losses = self.bbox_head.loss(self.neck(maps), batch_data_samples)
        return losses | self.distillation(batch_inputs, maps)


def _loss_for(backbone: Any, options: Mapping[str, Any]) -> FeatureLoss:
    levels = backbone.feature_info
    return FeatureLoss(widths=levels.channels(), strides=levels.reduction(), **options)
