"""Wraps a model with its pre- and post-processing, as one module to trace."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from cmt_dense.errors import UserError
from cmt_dense.inference.export.families import Frame, family_of, portable_form_of
from cmt_dense.inference.export.operators import Resample, sides
from cmt_dense.inference.model import TrainedModel
from cmt_dense.media.pixels import PixelRule, low_and_gain
from cmt_dense.models.layers import padded
from cmt_dense.models.normalization import Normalization
from cmt_dense.runs.config_tree import type_name
from cmt_dense.structures import LEAST_THRESHOLD
from cmt_dense.tasks.base import Axes

INPUTS: Axes = {"image": {0: "height", 1: "width"}}
# Intermediate tensors, which the check against PyTorch reads. They are not outputs of the file.
PROBES: Axes = {"resized": {2: "rows", 3: "columns"}, "features": {1: "values"}}


def as_loaded(pixels: Tensor, rule: PixelRule, axis: int = 0) -> Tensor:
    """Returns the pixels in OpenMMLab's channel order, which is BGR if there are three."""
    return pixels.flip(axis) if rule.channels == 3 else pixels


class Preprocess:
    def __init__(self, trained: TrainedModel, resize: bool) -> None:
        preprocessor = trained.model.data_preprocessor
        source = trained.cfg.filename
        steps = [s for s in trained.test_steps()[1:] if not type_name(s).startswith("Pack")]
        self.steps = steps if resize else []
        if odd := next((step for step in steps if not _is_known(step)), None):
            raise UserError(f"{source}: export cannot reproduce the test step {dict(odd)}")
        if (normalization := Normalization.of(preprocessor)) is None:
            raise UserError(f"{source}: export cannot reproduce {type(preprocessor).__name__}")
        self.normalization = normalization
        self.multiple = getattr(preprocessor, "pad_size_divisor", 1)
        self.rule = trained.setup.record.pixels

    def scaled(self, images: Tensor) -> Tensor:
        """Does what `PixelRule.apply` does, on a float tensor of [N, a file's bands, H, W]."""
        rule = self.rule
        if (picked := rule.picked(rule.file_bands)) != list(range(rule.file_bands)):
            images = images.index_select(1, torch.tensor(picked))
        if not rule.ranges:
            return images
        low, gain = (torch.from_numpy(each).view(-1, 1, 1) for each in low_and_gain(rule.ranges))
        levels = ((images - low) * gain + 0.5).floor()
        return torch.where(levels > 0, levels, 0).clamp(max=255)  # NaN too becomes 0

    def resized(self, image: Tensor) -> Tensor:
        """Scales and resizes [H, W, bands] to [1, channels, h, w], in whole grey levels."""
        pixels = self.scaled(image.permute(2, 0, 1)[None].float())
        for step in self.steps:
            if type_name(step) == "CenterCrop":
                side = step["crop_size"]
                top, left = ((sides(pixels) - side) / 2).round().long()
                pixels = pixels[:, :, top : top + side, left : left + side]
                continue
            shape = torch.cat(
                [torch.tensor([1, self.rule.channels]), _new_sides(step, sides(pixels).double())]
            )
            method = step.get("interpolation", "bilinear"), step.get("backend") == "pillow"
            pixels = (Resample.apply(pixels, shape, *method) + 0.5).floor().clamp(0, 255)
        return pixels

    def normalized(self, pixels: Tensor) -> Tensor:
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in self.normalization[:2])
        inputs = (
            (pixels if self.normalization.bgr_to_rgb else as_loaded(pixels, self.rule, 1)) - mean
        ) / std
        return padded(inputs, self.multiple)


def _is_known(step: Any) -> bool:
    match type_name(step):
        case "Resize":
            has_size = isinstance(step.get("scale"), list | tuple)
        case "ResizeEdge":
            has_size = step.get("edge", "short") == "short"
        case name:
            return name == "CenterCrop" and isinstance(step["crop_size"], int)
    return has_size and step.get("interpolation", "bilinear") in ("bilinear", "bicubic")


def _new_sides(step: Any, old: Tensor) -> Tensor:
    """Returns the (height, width) after a resize step, rounded as mmcv and mmpretrain do."""
    scale = step["scale"]
    if type_name(step) == "ResizeEdge":
        return (scale * old / old.min()).long()
    if not step.get("keep_ratio"):
        return torch.tensor(scale[::-1])
    ratio = (torch.tensor([max(scale), min(scale)]) / torch.stack([old.max(), old.min()])).min()
    return (old * ratio + 0.5).clamp(min=1).long()


class WholeModel(nn.Module):
    def __init__(self, trained: TrainedModel, resize: bool) -> None:
        super().__init__()
        self.model = trained.model
        self.family = family_of(trained.model, trained.cfg.filename)
        self.intake = Preprocess(trained, resize)
        # Half the threshold, so that a program may lower it and still count everything.
        self.sure = max((trained.threshold or 0) / 2, LEAST_THRESHOLD)
        if trained.setup.record.max_objects:
            self.sure = math.inf

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        pixels = self.intake.resized(image)
        features = self.model.extract_feat(self.intake.normalized(pixels))
        answer = self.family.answer(self.model, features, Frame(image, pixels, self.sure))
        return *answer, pixels + 0, flattened(features)


class PortableModel(nn.Module):
    """Maps a batch of RGB images, already at the model's input size, to its raw outputs."""

    def __init__(self, trained: TrainedModel) -> None:
        super().__init__()
        self.model = trained.model
        self.form = portable_form_of(trained.model, trained.cfg.filename)
        self.intake = Preprocess(trained, resize=False)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.model.extract_feat(self.intake.normalized(self.intake.scaled(images)))
        return *self.form.answer(self.model, features, images), flattened(features)


def flattened(features: Any) -> Tensor:
    """Returns a few channels of each level as one row per image, a cheap probe of the features."""
    return torch.cat([level[:, :8].flatten(1) for level in features], dim=1)
