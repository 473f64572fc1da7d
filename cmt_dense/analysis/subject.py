"""Loads the model to analyse, and prepares an image as that model sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from PIL import Image
from torch import Tensor

from cmt_dense.analysis.cost import build
from cmt_dense.analysis.sizes import windows
from cmt_dense.compat.checkpoint import is_url, read_checkpoint
from cmt_dense.errors import UserError
from cmt_dense.inference.model import TrainedModel
from cmt_dense.models import CMT, VARIANTS
from cmt_dense.models.normalization import PUBLISHED, Normalization
from cmt_dense.models.variants import title_of
from cmt_dense.models.weights import (
    has_published_names,
    load_backbone_weights,
    variant_in,
    weights_in,
)
from cmt_dense.options.commands import ModelOptions
from cmt_dense.run_files import RUN_FILE
from cmt_dense.runs.config_tree import dicts_in, type_name
from cmt_dense.runs.model_file import is_model_file
from cmt_dense.runs.run import Run
from cmt_dense.tasks import task_of
from cmt_dense.tasks.building import quietly, usable_device
from cmt_dense.tasks.setup import load_config

RANDOM = "RANDOM weights"
_WEIGHT_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt")

_BARE_BACKBONE_BOUND = (1344, 1344)


@dataclass
class Subject:
    model: Any  # a detector, a segmenter, a classifier, or a backbone alone; in eval mode
    weights: str | None = None  # the source of the backbone's weights; None if they are random
    has_random_heads: bool = False
    host: TrainedModel | None = None  # the config and its pipeline; None for a backbone alone
    normalization: Normalization | None = None  # overrides the model's own

    @property
    def backbone(self) -> Any:
        return getattr(self.model, "backbone", self.model)

    @property
    def device(self) -> Any:
        return next(self.model.parameters()).device

    @property
    def name(self) -> str:
        kind = type(self.backbone).__name__
        if isinstance(self.backbone, CMT):
            key = next((key for key, arch in VARIANTS.items() if arch == self.backbone.arch), None)
            return kind if key is None else title_of(key)
        return f"{kind}-{self.backbone.depth}" if kind.startswith("ResNe") else kind

    def describe(self) -> str:
        if self.weights is None:
            return f"{self.name} has {RANDOM}: this shows an architecture, and nothing learned."
        heads = f" What follows its backbone has {RANDOM}." if self.has_random_heads else ""
        return f"{self.name} has the weights of {self.weights}.{heads}"

    def normalized(self, rgb: Any) -> Any:
        """Turns an RGB image [3, H, W], from 0 to 255, into the batch that the backbone expects."""
        own = Normalization.of(getattr(self.model, "data_preprocessor", None))
        mean, std, is_rgb = self.normalization or own or PUBLISHED
        pixels = (rgb if is_rgb else rgb.flip(0)).float().to(self.device)
        mean, std = (pixels.new_tensor(values)[:, None, None] for values in (mean, std))
        return ((pixels - mean) / std)[None]


class UntrainedModel(TrainedModel):
    """A config's model with random weights, and its test pipeline."""

    def __init__(self, cfg: Config, device: str | None) -> None:
        self.cfg = cfg
        self.device = usable_device(device, cfg)
        self._pipelines = {}
        self.model = build(cfg).to(self.device)


def load_subject(
    source: str | Path,
    checkpoint: str | Path | None = None,
    *,
    device: str | None = None,
    image_size: Sequence[int] | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> Subject:
    """Loads a variant, checkpoint, config, model file or work directory for analysis.

    It reads only the weights that the arguments name, never those that a config names.
    """
    if source in VARIANTS or is_lone_checkpoint(source):
        if cfg_options:
            raise UserError(f"--cfg-options needs a config, and {source} is a bare backbone")
        if source not in VARIANTS:
            if checkpoint is not None:
                raise UserError(f"{source}: is a checkpoint already, so leave out --checkpoint")
            remedy = "Name its config, and pass this file as --checkpoint"
            source, checkpoint = variant_in(read_checkpoint(source), source, remedy), source
        return _with_backbone_weights(
            Subject(CMT(str(source)).to(usable_device(device))), checkpoint
        )

    has_weights = Path(source).suffix == ".pth" or is_model_file(source)
    if not has_weights and not Path(source, RUN_FILE).is_file():
        cfg = load_config(source, cfg_options)
        if checkpoint is None or _holds_only_a_backbone(checkpoint, cfg):
            if image_size is not None:
                task_of(cfg).set_image_size(cfg, image_size)
            untrained = UntrainedModel(cfg, device)
            subject = Subject(untrained.model, has_random_heads=True, host=untrained)
            return _with_backbone_weights(subject, checkpoint)
    options = ModelOptions(checkpoint=checkpoint, image_size=image_size, cfg_options=cfg_options)
    with quietly():
        trained = TrainedModel(Run.open(source, checkpoint), options, device)
    return Subject(trained.model, str(trained.checkpoint), host=trained)


def is_lone_checkpoint(source: str | Path) -> bool:
    """Whether `source` is a URL, or a file of weights that is not in a work directory."""
    path = Path(source)
    is_file = path.suffix in _WEIGHT_SUFFIXES and not (path.parent / RUN_FILE).is_file()
    return is_file or is_url(str(source))


def _holds_only_a_backbone(checkpoint: str | Path, cfg: Config) -> bool:
    if Path(checkpoint).is_dir():
        return False
    state = weights_in(read_checkpoint(checkpoint), checkpoint)
    if has_published_names(state):
        return "head" not in cfg.model  # the authors' files fill a whole model that has one
    return "stages.0.norm.weight" in state


def _with_backbone_weights(subject: Subject, checkpoint: str | Path | None) -> Subject:
    subject.model.eval()
    if checkpoint is not None:
        backbone = subject.backbone
        if not isinstance(backbone, CMT):
            raise UserError(f"{checkpoint}: holds CMT, but the config's backbone is {subject.name}")
        inputs = backbone.host_normalization if backbone.check_normalization else None
        with quietly():
            load_backbone_weights(backbone, backbone.arch, checkpoint, inputs=inputs)
        subject.weights = str(checkpoint)
    return subject


@dataclass(frozen=True)
class ModelInput:
    """An image as the model takes it, with the mapping between its points and the original's.

    Points are (x, y), and pixel (0, 0) reaches from 0 to 1.
    """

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
    """Prepares `image` for the subject's model.

    For a model that slides windows, it returns the window whose centre is nearest to `point`.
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
