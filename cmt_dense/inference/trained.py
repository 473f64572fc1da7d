"""A trained model, ready to run, with the pipeline that it was evaluated through."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.registry import DATASETS

from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.data.load_image import LoadImage
from cmt_dense.engine.anchors import use_anchors
from cmt_dense.engine.config_tree import datasets_in, dicts_in, type_name
from cmt_dense.engine.devices import usable_device
from cmt_dense.engine.head_size import size_heads
from cmt_dense.engine.image_size import image_size_of, set_image_size
from cmt_dense.engine.max_objects import set_max_objects
from cmt_dense.engine.record import Record
from cmt_dense.engine.tasks import build_model, in_scope, task_of
from cmt_dense.engine.trained_run import config_and_checkpoint
from cmt_dense.errors import UserError
from cmt_dense.models.weights import fitting_weights

Batch = dict[str, list[Any]]

_LABEL_READERS = ("LoadAnnotations", "LoadMask", "LoadPanopticAnnotations")
_RESIZERS = ("Resize", "FixScaleResize", "FixShapeResize", "ResizeShortestEdge")


class TrainedModel:
    """`source` is a work directory, a checkpoint in one, or a config that `checkpoint` fits."""

    def __init__(
        self,
        source: str | Path,
        checkpoint: str | Path | None = None,
        *,
        device: str | None = None,
        image_size: Sequence[int] | None = None,
        max_objects: int | None = None,
        cfg_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.cfg, self.checkpoint = config_and_checkpoint(source, checkpoint, cfg_options)
        self.device = usable_device(device, self.cfg)
        cfg, contents = self.cfg, read_checkpoint(self.checkpoint)
        self.task = task_of(cfg)
        self.record = Record.within(contents, self.checkpoint)
        self.metainfo = dict(self.record.metainfo or _stock_metainfo(cfg))
        self.classes = tuple(map(str, self.metainfo["classes"]))

        if self.record.config is not None:  # which --data and --image-size may have changed
            size_heads(cfg, len(self.classes))
            use_anchors(cfg, self.record.setting("fitted_anchors"))
            if image_size is None and not Path(source).is_dir():
                image_size = image_size_of(self.record.config)
        if image_size is not None and tuple(image_size) != image_size_of(cfg):
            set_image_size(cfg, image_size)
        if max_objects is not None:
            set_max_objects(cfg, max_objects)
        self.model = build_model(cfg)
        state = fitting_weights(self.model, contents, self.checkpoint)
        self.model.load_state_dict(self.model.state_dict() | state)
        self.model.to(self.device).eval()
        self._pipelines: dict[tuple[float, float] | None, Compose] = {}

    def setting(self, name: str) -> Any:
        """Of the run that wrote the checkpoint."""
        return self.record.setting(name) or self.cfg.get(name)

    def prepare(self, image: np.ndarray, scale: tuple[float, float] | None = None) -> Batch:
        """A batch of one RGB image, resized as in evaluation, or else by `scale` on each axis."""
        if scale is not None:  # a side keeps one pixel
            scale = (max(scale[0], 1 / image.shape[1]), max(scale[1], 1 / image.shape[0]))
        if scale not in self._pipelines:
            self._pipelines[scale] = self._pipeline(scale)
        packed = self._pipelines[scale]({"rgb": image, "img_path": None, "img_id": 0})
        return {key: [value] for key, value in packed.items()}

    def test_steps(self) -> list[Any]:
        """Of the test pipeline, without those that read labels."""
        dataset = next(part for part in dicts_in(self.cfg.test_dataloader) if "pipeline" in part)
        steps = [s for s in deepcopy(dataset["pipeline"]) if type_name(s) not in _LABEL_READERS]
        if type_name(steps[0]) != "LoadImageFromFile":
            raise UserError(f"{self.cfg.filename}: its test pipeline does not load image files")
        return steps

    def _pipeline(self, scale: tuple[float, float] | None) -> Compose:
        steps = self.test_steps()
        load = LoadImage(steps.pop(0).get("to_float32", False))
        if scale is not None:
            stock: Any = next((step for step in steps if type_name(step) in _RESIZERS), {})
            kept = {key: stock[key] for key in ("backend", "interpolation") if key in stock}
            steps = [step for step in steps if step is not stock]
            steps.insert(0, {"type": "Resize", "scale_factor": scale, **kept})
        with in_scope(self.cfg):
            return Compose([load, *steps])


def _stock_metainfo(cfg: Config) -> Mapping[str, Any]:
    """For a checkpoint that does not name its classes."""
    if cfg.get("published_weights"):
        from cmt_dense.data.class_dataset import imagenet_names  # which needs the extra

        return {"classes": imagenet_names()}
    for dataset in datasets_in(cfg.test_dataloader):
        with in_scope(cfg):
            stock = getattr(DATASETS.get(dataset["type"]), "METAINFO", {})
        if (metainfo := {**stock, **(dataset.get("metainfo") or {})}).get("classes"):
            return metainfo
    count = next((part["num_classes"] for part in dicts_in(cfg.model) if "num_classes" in part), 0)
    return {"classes": [str(label) for label in range(count)]}
