"""A whole model, from an RGB image to its answer, as one module to trace."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmt_dense.errors import UserError
from cmt_dense.inference.export import detectors
from cmt_dense.inference.export.intake import Intake, sides
from cmt_dense.inference.export.operators import Axes
from cmt_dense.inference.trained import TrainedModel

INPUTS: Axes = {"image": {0: "height", 1: "width"}}
_OBJECTS = {name: {0: "objects"} for name in ("boxes", "scores", "labels")}
OUTPUTS: dict[str, Axes] = {
    "detection": _OBJECTS,
    "instance": {**_OBJECTS, "masks": {0: "objects", 1: "height", 2: "width"}},
    "semantic": {"labels": {0: "height", 1: "width"}},
    "classification": {"scores": {}},
}
# Inner tensors, which the check reads and the file does not offer.
PROBES: Axes = {"resized": {2: "rows", 3: "columns"}, "features": {0: "values"}}


class WholeModel(nn.Module):
    def __init__(self, trained: TrainedModel, resize: bool) -> None:
        super().__init__()
        self.model, self.task = trained.model, trained.task
        if reason := _obstacle(self.model, self.task):
            raise UserError(f"{trained.cfg.filename}: {reason}")
        self.intake = Intake(trained, resize)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        model, pixels = self.model, self.intake.resized(image)
        features = model.extract_feat(self.intake.normalized(pixels))
        answer: tuple[Tensor, ...]
        if self.task == "classification":
            answer = (model.head(features).softmax(dim=1)[0],)
        elif self.task == "semantic":
            answer = (_labels(model.decode_head, features, pixels.shape[2:], image.shape[:2]),)
        else:
            frame = detectors.Frame(sides(pixels), torch._shape_as_tensor(image)[:2])
            answer = detectors.detect(model, features, frame)
        return *answer, pixels + 0, flattened(features)


def flattened(features: Any) -> Tensor:
    """A few channels of each level, which cost the file next to nothing to gather."""
    return torch.cat([level[:, :8].flatten() for level in features])


def _labels(head: Any, features: Any, *sizes: Any) -> Tensor:
    logits = head(features)
    for size in sizes:  # mmseg goes by way of the model's input size too
        logits = F.interpolate(logits, size, mode="bilinear", align_corners=head.align_corners)
    if head.out_channels == 1:
        return (logits[0, 0].sigmoid() > head.threshold).long()
    return logits[0].argmax(dim=0)


def _obstacle(model: Any, task: str) -> str | None:
    if task in ("detection", "instance"):
        return detectors.obstacle(model)
    if task == "classification":
        return None
    if type(model).__name__ != "EncoderDecoder" or not hasattr(model.decode_head, "conv_seg"):
        return f"export cannot take {type(model.decode_head).__name__}"
    if (model.test_cfg or {}).get("mode") == "slide":
        return "export cannot slide windows. Pass --cfg-options model.test_cfg.mode=whole"
    return None
