"""A whole model, from an RGB image to its answer, as one module to trace."""

from typing import Any

import torch
from torch import Tensor, nn

from cmt_dense.inference.export.detectors import Frame
from cmt_dense.inference.export.families import family_of, portable_form_of
from cmt_dense.inference.export.intake import Intake
from cmt_dense.inference.trained import TrainedModel
from cmt_dense.tasks.base import Axes

INPUTS: Axes = {"image": {0: "height", 1: "width"}}
# Inner tensors, which the check reads and the file does not offer.
PROBES: Axes = {"resized": {2: "rows", 3: "columns"}, "features": {1: "values"}}


class WholeModel(nn.Module):
    def __init__(self, trained: TrainedModel, resize: bool) -> None:
        super().__init__()
        self.model, self.family = trained.model, family_of(trained.model, trained.cfg.filename)
        self.intake = Intake(trained, resize)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        pixels = self.intake.resized(image)
        features = self.model.extract_feat(self.intake.normalized(pixels))
        answer = self.family.answer(self.model, features, Frame(image, pixels))
        return *answer, pixels + 0, flattened(features)


class PortableModel(nn.Module):
    """From a batch of RGB images, at the size that the model is to see, to its raw answers."""

    def __init__(self, trained: TrainedModel) -> None:
        super().__init__()
        self.model, self.form = trained.model, portable_form_of(trained.model, trained.cfg.filename)
        self.intake = Intake(trained, resize=False)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.model.extract_feat(self.intake.normalized(self.intake.scaled(images)))
        return *self.form.answer(self.model, features, images), flattened(features)


def flattened(features: Any) -> Tensor:
    """A few channels of each level, which cost the file next to nothing to gather."""
    return torch.cat([level[:, :8].flatten(1) for level in features], dim=1)
