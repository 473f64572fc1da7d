"""An image as a model sees it at inference, and the way back to the image's own pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cmt_dense.analysis.maps.subject import Subject
from cmt_dense.analysis.sizes import windows
from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import dicts_in, type_name

_BARE_BACKBONE_BOUND = (1344, 1344)


@dataclass(frozen=True)
class ModelInput:
    """Points are (x, y), with pixel (0, 0) reaching from 0 to 1."""

    tensor: Tensor  # [1, 3, H, W], normalised
    scale: np.ndarray
    offset: np.ndarray  # the tensor's top left corner in the resized image

    def from_image(self, points: np.ndarray) -> np.ndarray:
        return points * self.scale - self.offset

    def to_image(self, points: np.ndarray) -> np.ndarray:
        return (points + self.offset) / self.scale

    @property
    def size(self) -> np.ndarray:
        return np.array(self.tensor.shape[:1:-1])


def model_input(
    subject: Subject, image: np.ndarray, point: np.ndarray, bound: Sequence[int] | None = None
) -> ModelInput:
    """Of a model that slides windows, the one that has `point` nearest to its centre.

    A backbone alone has no pipeline, and takes the image scaled to fit `bound`.
    """
    if subject.host is None:
        return _fitted(subject, image, bound)
    whole = _through_pipeline(subject, image)
    corners = np.array(windows(getattr(subject.model, "test_cfg", None), whole.size.tolist()))
    distances = np.abs((corners[:, :2] + corners[:, 2:]) / 2 - whole.from_image(point)).sum(axis=1)
    left, top, right, bottom = corners[distances.argmin()]
    window = whole.tensor[..., top:bottom, left:right]
    return ModelInput(window, whole.scale, np.add(whole.offset, (left, top)))


def _fitted(subject: Subject, image: np.ndarray, bound: Sequence[int] | None) -> ModelInput:
    size = np.array(image.shape[1::-1])
    ratio = min(bound / size) if bound is not None else min(1, *(_BARE_BACKBONE_BOUND / size))
    width, height = (max(1, round(side * ratio)) for side in size)
    resized = torch.tensor(np.array(Image.fromarray(image).resize((width, height))))
    return ModelInput(
        subject.normalized(resized.permute(2, 0, 1)), (width, height) / size, 0 * size
    )


def _through_pipeline(subject: Subject, image: np.ndarray) -> ModelInput:
    host = subject.host
    if host is None or not host.cfg.get("test_dataloader"):
        raise UserError("the config has no test_dataloader, whose pipeline prepares the image")
    crops = {
        name for step in dicts_in(host.cfg.test_dataloader) if "Crop" in (name := type_name(step))
    }
    if unknown := crops - {"CenterCrop"}:
        raise UserError(f"{host.cfg.filename}: cannot follow a pixel through {', '.join(unknown)}")
    batch = subject.model.data_preprocessor(host.prepare(image), False)
    meta = batch["data_samples"][0].metainfo
    scale = np.array(meta.get("scale_factor", (1.0, 1.0)))
    # Padding goes to the bottom and the right, so only a crop moves the corner.
    spare = np.round(image.shape[1::-1] * scale) - meta["img_shape"][1::-1]
    return ModelInput(batch["inputs"], scale, np.round(spare / 2).clip(min=0) * bool(crops))
