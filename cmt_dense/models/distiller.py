"""A backbone that learns to give a teacher's features."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn

TARGET_STRIDE = 16


class Distiller(BaseModel):
    """Each of the backbone's maps is projected to the teacher's `width`, and their sum is matched.

    So the finer stages, which a detector reads too, are taught directly.
    """

    def __init__(self, backbone: Mapping[str, Any], width: int, data_preprocessor: Any) -> None:
        super().__init__(data_preprocessor)
        self.backbone = MODELS.build(dict(backbone))
        self.projections = nn.ModuleList(nn.Conv2d(n, width, 1) for n in self.backbone.out_channels)

    def forward(self, inputs: Tensor, data_samples: Sequence[Tensor], mode: str = "loss") -> Any:
        target, total = torch.stack(list(data_samples)), torch.zeros(())
        size = (target.shape[2], target.shape[3])
        for project, level in zip(self.projections, self.backbone(inputs), strict=True):
            if level.shape[2] > size[0]:
                total = total + project(F.adaptive_avg_pool2d(level, size))
            else:
                total = total + F.interpolate(project(level), size, mode="bilinear")
        return {"loss": F.mse_loss(total.float(), target)}
