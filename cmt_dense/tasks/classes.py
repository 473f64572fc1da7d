"""The classification task, which gives a whole image one class."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config

from cmt_dense.compat.environment import require_mmpretrain
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.postprocessing import Arrays, Scores
from cmt_dense.runs.config_tree import LOADERS, dicts_in, type_name
from cmt_dense.structures import Classification
from cmt_dense.tasks.base import Axes, Figure, Step, Task
from cmt_dense.tasks.image_size import require_usable_size

_FIGURES = (
    Figure("accuracy/top1", "top-1", "Accuracy: top-1"),
    Figure("accuracy/top5", "top-5", "top-5"),
    Figure("accuracy/mean_per_class", "mean per class", "mean per class"),
)
_OUTPUTS: Axes = {"scores": {}}


class Classifying(Scores, Task[Classification]):
    noun = "classifier"
    scope = "mmpretrain"
    dataset = "cmt_dense.ClassFolderDataset"
    metric = "cmt_dense.Accuracy"
    recipe = "classifier_cmt_ti_small"
    pretrained_recipe = "classifier_cmt_micro"
    headlines = (_FIGURES,)
    outputs = _OUTPUTS
    unit = "images"

    def claims(self, cfg: Config, model: Any) -> bool:
        return type_name(model) == "ImageClassifier"

    def require_library(self, source: object) -> None:
        require_mmpretrain(source)

    def require_any_size(self, option: str) -> None:
        raise UserError(
            f"{option}: a classifier gives one answer for a whole image, and needs its resize and "
            "crop"
        )

    def scale_with_backbone(self, cfg: Config, size: Size, ratio: float) -> None:
        self.set_image_size(cfg, [round(side * ratio) for side in size])

    def image_size(self, cfg: Config) -> tuple[int, ...] | None:
        return (side, side) if (side := _crop_side(cfg)) else super().image_size(cfg)

    def set_image_size(self, cfg: Config, size: Sequence[int]) -> None:
        if (old := _crop_side(cfg)) is None:
            return super().set_image_size(cfg, size)
        require_usable_size(size)
        if size[0] != size[1]:
            raise UserError(
                f"--image-size {size[0]} {size[1]}: this classifier takes a square crop"
            )
        steps = dicts_in([cfg.get(name) for name in (*LOADERS, "tta_pipeline")])
        for step in {id(step): step for step in steps}.values():
            for field in step.keys() & {"scale", "crop_size"}:
                if isinstance(step[field], int):
                    step[field] = max(1, step[field] * size[0] // old)

    def flip_tta(self, cfg: Config, steps: list[Step], pack: Step) -> tuple[Step, list[Step]]:
        return {"type": "AverageClsScoreTTA"}, [pack]

    def evaluator(self, max_objects: int | None) -> dict[str, Any]:
        return {"type": self.metric, "topk": (1, 5)}

    def show_with(self, runner: Any, hook: Any, folder: Path | None) -> None:
        hook.enable = True
        hook.interval = 1
        hook.out_dir = folder and str(folder)

    def read(
        self, sample: Any, size: Size, classes: Sequence[str], model: Any, is_tile: bool
    ) -> Classification:
        return Classification(classes, sample.pred_score.float().cpu().numpy())

    def agreement(self, found: Arrays, sample: Any) -> tuple[int, int]:
        return int(np.allclose(found["scores"], sample.pred_score.numpy(), 1e-2, 1e-5)), 1

    def fill(self, sample: Any, found: Classification) -> None:
        sample.set_pred_score(torch.from_numpy(found.scores)).set_pred_label(found.label)

    def classes_to_label(self, classes: Sequence[str], form: str) -> list[str]:
        raise UserError(f"--format {form}: holds objects or masks. A classifier takes --format csv")


def _crop_side(cfg: Config) -> int | None:
    steps = dicts_in(cfg.get("test_dataloader") or cfg.get("val_dataloader"))
    sides = (step["crop_size"] for step in steps if type_name(step) == "CenterCrop")
    return next((side for side in sides if isinstance(side, int)), None)
