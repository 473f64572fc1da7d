"""The semantic segmentation task, which gives each pixel a class."""

import math
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmengine.structures import PixelData
from torch import Tensor

from cmt_dense.compat import install_for_mmseg
from cmt_dense.data.names import object_classes
from cmt_dense.media.header import Size
from cmt_dense.postprocessing import Arrays, LabelMaps
from cmt_dense.postprocessing.merge_tiles import grid_step
from cmt_dense.runs.config_tree import dicts_in, type_name
from cmt_dense.structures import Segmentation
from cmt_dense.tasks.base import Figure, Step, Task
from cmt_dense.tasks.image_size import scale_pipelines
from cmt_dense.tasks.wiring import (
    LABEL_READERS,
)

MASK_DATASET = "cmt_dense.MaskFolderDataset"

_MOST_LOGITS = 2**27  # mmseg enlarges every class's logits to the image's size
_POOLING_HEADS = ("PSPHead", "UPerHead", "APCHead", "DMHead", "ANNHead")
_FIGURES = (
    Figure("mIoU", "mIoU", "mIoU"),
    Figure("mAcc", "mean accuracy"),
    Figure("aAcc", "pixel accuracy", "pixel accuracy"),
)
_OUTPUTS = {"labels": {0: "height", 1: "width"}}


class Segmenting(LabelMaps, Task[Segmentation]):
    noun = "segmenter"
    scope = "mmseg"
    dataset = MASK_DATASET
    metric = "cmt_dense.IoUMetric"
    recipe = "light_seg_cmt_n_small"
    pretrained_recipe = "light_seg_cmt_micro"
    adamw = (6e-5, 0.01)
    headlines = (_FIGURES,)
    outputs = _OUTPUTS
    unit = "pixels"

    def claims(self, cfg: Config, model: Any) -> bool:
        return "decode_head" in model

    def patch_library(self) -> None:
        install_for_mmseg()

    def obstacle_on_mps(self, cfg: Config) -> str | None:
        if any("pool_scales" in p or type_name(p) in _POOLING_HEADS for p in dicts_in(cfg.model)):
            return "mps cannot pool a map to a size that does not divide it, as this head does"
        return super().obstacle_on_mps(cfg)

    def set_image_size(self, cfg: Config, size: Sequence[int]) -> None:
        scale_pipelines(cfg, size, by_short_side=True)

    def flip_tta(self, cfg: Config, steps: list[Step], pack: Step) -> tuple[Step, list[Step]]:
        # Predictions are mirrored back, so the labels must be read after the mirroring.
        readers = [step for step in steps if type_name(step) in LABEL_READERS]
        return {"type": "SegTTAModel"}, [*readers, pack]

    def output_files(self, out: str, images: Sequence[Path]) -> tuple[Path, list[str]]:
        return Path(out), [f"{image.stem}.png" for image in images]

    def keep_output(self, cfg: Config, out: str, folder: Path) -> None:
        next(dicts_in(cfg.test_evaluator))["output_dir"] = str(folder)

    def pictures_folder(self, log_dir: str, show_dir: str) -> Path:
        return Path(show_dir, "vis_data", "vis_image")

    def show_with(self, runner: Any, hook: Any, folder: Path | None) -> None:
        hook.draw = True
        hook.interval = 1
        if folder and (backend := runner.visualizer.get_backend("LocalVisBackend")):
            backend._img_save_dir = str(folder.resolve())

    def limit_memory(self, cfg: Config, classes: int, packed: dict[str, Any]) -> None:
        if classes * math.prod(packed["data_samples"].ori_shape) > _MOST_LOGITS:
            packed["data_samples"].set_metainfo({"ori_shape": packed["inputs"].shape[1:]})

    def batch_key(self, packed: dict[str, Any]) -> Hashable:
        """Includes the original size, since mmseg logs a warning for each batch of mixed sizes."""
        return packed["inputs"].shape, tuple(packed["data_samples"].ori_shape)

    def read(
        self, sample: Any, size: Size, classes: Sequence[str], model: Any, is_tile: bool
    ) -> Segmentation:
        logits = sample.seg_logits.data.float()
        if len(logits) == 1:  # a binary head, whose output is already a probability
            logits = torch.cat([torch.full_like(logits, model.decode_head.threshold), logits])
        return _label_pixels(logits, size, classes, rated=is_tile)

    def labelled_sample(self, record: dict[str, Any], size: Size) -> Any:
        from mmseg.structures import SegDataSample

        sample = SegDataSample(metainfo={"img_path": record["img_path"], "ori_shape": size[::-1]})
        truth = record["labels"].read(record["mask"])
        sample.gt_sem_seg = PixelData(data=torch.from_numpy(truth)[None])
        return sample

    def fill(self, sample: Any, found: Segmentation) -> None:
        sample.pred_sem_seg = PixelData(data=torch.from_numpy(found.labels)[None])

    def classes_to_label(self, classes: Sequence[str], form: str) -> list[str]:
        return list(classes) if form == "masks" else object_classes(classes)

    def agreement(self, found: Arrays, sample: Any) -> tuple[int, int]:
        return (found["labels"] == sample.pred_sem_seg.data[0].numpy()).sum(), found["labels"].size


def _label_pixels(logits: Tensor, size: Size, classes: Sequence[str], rated: bool) -> Segmentation:
    """Returns each pixel's best class at `size`, and its probability too if `rated`."""
    shape = size[::-1]
    dtype = np.min_scalar_type(len(classes))
    best = _enlarged(logits[0], shape).clone()
    labels = torch.zeros_like(best, dtype=torch.uint8 if dtype == np.uint8 else torch.int16)
    for label in range(1, len(logits)):
        plane = _enlarged(logits[label], shape)
        labels.masked_fill_(plane > best, label)
        torch.maximum(best, plane, out=best)
    chances = _enlarged(logits.softmax(dim=0).amax(dim=0), shape).cpu().numpy() if rated else None
    step = grid_step(logits.shape[1:])
    coarse = logits[:, ::step, ::step].softmax(dim=0).amax(dim=0).cpu().numpy()
    return Segmentation(classes, labels.cpu().numpy().astype(dtype, copy=False), chances, coarse)


def _enlarged(plane: Tensor, shape: tuple[int, ...]) -> Tensor:
    if plane.shape == shape:
        return plane
    return F.interpolate(plane[None, None], shape, mode="bilinear")[0, 0]
