"""Teaches a backbone to give the feature maps of a trained model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.detectors import RTMDet
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn

from cmt_dense.models.layers import as_tokens
from cmt_dense.models.timm_models import Teacher

_MOST_DIRECTIONS = 256
_UNIT_STRIDE = 16  # a map's loss is weighted by its stride over this one
_RIDGE = 1e-2


class FeatureLoss(nn.Module):
    """Runs the teacher on the student's own images, and matches their maps stride by stride.

    Call `fit` before training.

    Args:
        teacher: The name of a timm model.
        widths: The width of each of the student's maps.
        strides: The stride of each of the student's maps.
        weight: Multiplies the whole loss.
    """

    is_fitted: Tensor

    def __init__(
        self, teacher: str, widths: Sequence[int], strides: Sequence[int], weight: float = 1
    ) -> None:
        super().__init__()
        self.teacher = Teacher(teacher, strides)
        self.strides = strides
        self.weight = weight
        self.levels: Any = nn.ModuleList(map(_Level, widths, self.teacher.widths))
        self.register_buffer("is_fitted", torch.tensor(False))

    def forward(self, images: Tensor, maps: Sequence[Tensor]) -> dict[str, Tensor]:
        pairs = zip(self.strides, self.levels, self._pairs(images, maps), strict=True)
        return {
            f"loss_stride_{stride}": level(*pair) * (self.weight * stride / _UNIT_STRIDE)
            for stride, level, pair in pairs
        }

    @torch.no_grad()
    def fit(self, batches: Iterable[tuple[Tensor, Sequence[Tensor]]]) -> None:
        """Sets the targets and the projections, from batches of images and the student's maps."""
        by_level = zip(*(self._pairs(*batch) for batch in batches), strict=True)
        for level, pairs in zip(self.levels, by_level, strict=True):
            level.fit(*(torch.cat(rows).cpu().double() for rows in zip(*pairs, strict=True)))
        self.is_fitted.fill_(True)

    def _pairs(self, images: Tensor, maps: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Returns the student's and teacher's features at each stride, as [positions, width]."""
        targets = self.teacher(images, [level.shape[2:] for level in maps])
        return [(_rows(ours), _rows(theirs)) for ours, theirs in zip(maps, targets, strict=True)]


class _Level(nn.Module):
    mean: Tensor
    basis: Tensor

    def __init__(self, width: int, teacher_width: int) -> None:
        super().__init__()
        directions = min(teacher_width, _MOST_DIRECTIONS)
        self.projection = nn.Linear(width, directions)
        self.register_buffer("mean", torch.zeros(teacher_width))
        self.register_buffer("basis", torch.zeros(teacher_width, directions))

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        target = (teacher - self.mean) @ self.basis
        return F.mse_loss(self.projection(student).float(), target.float())

    def fit(self, student: Tensor, teacher: Tensor) -> None:
        """Fits the target to the teacher's principal components, and then fits the projection.

        The target is scaled to a mean variance of 1.
        """
        count = self.basis.shape[1]
        centred = teacher - teacher.mean(dim=0)
        variances, directions = torch.linalg.eigh(centred.T.cov())
        variances = variances[-count:].clamp(min=1e-6 * float(variances[-1]) + 1e-12)
        # Whiten halfway, so that a few strong components do not use up the student's capacity.
        basis = directions[:, -count:] / variances**0.25 / variances.sqrt().mean().sqrt()
        self.mean.copy_(teacher.mean(dim=0))
        self.basis.copy_(basis)

        # Fit the projection by ridge regression, so that a trained student loses nothing at first.
        inputs = student - student.mean(dim=0)
        gram = inputs.T @ inputs
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-12)
        weight = torch.linalg.solve(gram, inputs.T @ centred @ basis).T
        self.projection.weight.copy_(weight)
        self.projection.bias.copy_(-weight @ student.mean(dim=0))


def _rows(maps: Tensor) -> Tensor:
    return as_tokens(maps).flatten(0, 2)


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
