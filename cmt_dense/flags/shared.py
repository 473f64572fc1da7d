"""The options that several commands take. None leaves the config as it is."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from cmt_dense.flags.declaring import KeyValues, Options, StrPath, flag, switch
from cmt_dense.flags.values import band, count, mask_value, pattern, positive_int, seed, share, word

FORMATS = ["coco", "yolo", "yolo-pose", "yolo-polygons", "voc", "labelme", "cvat", "labelstudio"]
FORMATS += ["kitti", "csv", "masks"]
Paths = StrPath | Sequence[StrPath]


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    device: str | None = flag(
        "such as cpu, cuda, cuda:1 or mps; by default, a GPU that the model can use", read=str
    )


@dataclass(frozen=True, kw_only=True)
class RunningOptions(DeviceOptions):
    compile: bool = switch("apply torch.compile to each of CMT's blocks; meant for a GPU")


@dataclass(frozen=True, kw_only=True)
class ConfigOptions(Options):
    image_size: int | Sequence[int] | None = flag(
        "the size that images are scaled to fit, keeping their shape; by default, the model's",
        ("W", "H"),
        positive_int,
        nargs=2,
    )
    max_objects: int | None = flag(
        "the most that a detector keeps, and that AP counts, in an image or a tile; usually 100",
        "N",
        positive_int,
    )
    cfg_options: Mapping[str, Any] | None = flag(
        "changes to the config, such as model.backbone.with_cp=True",
        "KEY=VALUE",
        nargs="+",
        action=KeyValues,
    )

    @property
    def size(self) -> tuple[int, int] | None:
        """`image_size`, as it has been read."""
        size: Any = self.image_size
        return size and tuple(size)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(ConfigOptions):
    checkpoint: StrPath | None = flag("by default, the run's last", "FILE", os.fspath)


@dataclass(frozen=True, kw_only=True)
class LabelOptions(Options):
    format: str | None = flag(
        "for images that are labelled in more than one format: the one to read", choices=FORMATS
    )
    classes: Sequence[str] | int | StrPath | None = flag(
        "for masks, or YOLO without names: the names in order, their number, or a file of them",
        "NAME",
        word,
        nargs="+",
    )
    ignore_index: int | None = flag(
        "for masks: the unlabelled value; by default, 255", "N", mask_value
    )

    @property
    def class_words(self) -> list[str] | None:
        """`classes`, as the words that would follow the flag."""
        return cast("list[str] | None", self.classes)


@dataclass(frozen=True, kw_only=True)
class SplitOptions(Options):
    val_share: float | None = flag(
        "for data with no val split: the share to set aside; by default, 0.2", "F", share
    )
    split_seed: int | None = flag("draws that share; by default, 0", "N", seed)
    group: str | None = flag(
        "keeps images on one side if this regular expression finds the same text in their names "
        "or paths; or `folder`. By default, frames that are named as one video's",
        "PATTERN",
        pattern,
    )


@dataclass(frozen=True, kw_only=True)
class BandOptions(Options):
    bands: Sequence[int] | None = flag(
        "the bands of each image to use, counted from 1; by default, all", "N", band, nargs="+"
    )


@dataclass(frozen=True, kw_only=True)
class RunOptions(RunningOptions, ConfigOptions, LabelOptions, BandOptions):
    data: Paths | None = flag(
        "labelled objects, images and masks, or class folders; several are merged",
        "DIR",
        Path,
        nargs="+",
    )
    work_dir: StrPath | None = flag("where to write", "DIR", Path)
    skip_image_check: bool = switch(
        "do not decode every image first; for a large set that has passed `check`"
    )
    workers: int | None = flag("processes that load images; 0 loads them in this one", "N", count)
    verbose: bool = switch("print the log, in place of the progress bar")
    launcher: str = flag(
        "what started the processes", default="none", choices=["none", "pytorch", "slurm", "mpi"]
    )

    @property
    def paths(self) -> list[Path]:
        """`data`, as it has been read."""
        return cast("list[Path]", self.data or [])
