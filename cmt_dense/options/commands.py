"""Each command's options. A field that is not a flag is a positional argument.

An option of None leaves the config as it is.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import Any, cast

from cmt_dense.options import values
from cmt_dense.options.declaring import KeyValues, Options, StrPath, flag, same_flag, switch
from cmt_dense.options.values import (
    band,
    count,
    duration,
    mask_value,
    pattern,
    positive_float,
    positive_int,
    seed,
    share,
    word,
)

FORMATS = [
    "coco",
    "yolo",
    "yolo-boxes",
    "yolo-pose",
    "yolo-polygons",
    "voc",
    "labelme",
    "cvat",
    "labelstudio",
    "kitti",
    "dota",
    "csv",
    "masks",
]
PREDICTION_FORMATS = ["coco", "yolo", "voc", "labelme", "labelstudio", "masks", "csv"]
NOTHING_TO_TRAIN = "there is nothing to train on. Pass --data DIR, a config, or both"
TEST_DEV = "test-dev"
_SPLITS = ["train", "val", "test", "all"]
_VARIANTS = ["n", "micro", "ti", "xs", "s", "b"]
_TASKS = ["detection", "instance", "semantic", "classification"]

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
        "the most that a detector keeps, and that AP counts, in an image or a tile; by default, "
        "as many as there are",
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
        """`image_size` as a (width, height) tuple, or None."""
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
    unlabelled: str | None = flag(
        "for images without a label file: they show nothing, or are to be left out",
        choices=["empty", "skip"],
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
        """`data` as a list of paths, which is empty without --data."""
        return cast("list[Path]", self.data or [])


@dataclass(frozen=True)
class _WithPaths(Options):
    """Options whose one positional argument is a path, or several."""

    @property
    def paths(self) -> list[Path]:
        (name,) = (each.name for each in fields(self) if not each.metadata)
        return list(map(Path, getattr(self, name)))

    def _argument(self, name: str, value: Any) -> list[str]:
        if not (given := [value] if isinstance(value, str | os.PathLike) else list(value)):
            raise ValueError("must not be empty")
        return [os.fspath(each) for each in given]


@dataclass(frozen=True)
class DataOptions(_WithPaths, SplitOptions, LabelOptions):
    """The options of the commands that read data but no model."""

    data: Paths


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(DataOptions):
    to: str = flag("the format to write", choices=["coco", "yolo", "voc", "masks"], required=True)
    out: StrPath = flag("a new or empty folder", "DIR", Path, required=True)


@dataclass(frozen=True, kw_only=True)
class CheckOptions(DataOptions, BandOptions):
    task: str | None = flag("for a folder that could be read in more than one way", choices=_TASKS)
    out: StrPath | None = flag(
        "for the report; on the command line, by default, work_dirs/check/NAME", "DIR", Path
    )


@dataclass(frozen=True)
class TrainOptions(SplitOptions, RunOptions):
    config: StrPath | None = None
    _: KW_ONLY
    task: str | None = flag(
        "without a config, for data that could train more than one", choices=_TASKS
    )
    tile: bool | int | Sequence[int] = flag(
        "learn from windows of large images: of SIDE, of W H or, alone, of the config's image size",
        "SIDE",
        positive_int,
        default=False,
        nargs="*",
    )
    pretrained: StrPath | None = flag(
        "the starting weights", "FILE|DIR|URL|shipped|published|none", os.fspath
    )
    arch: str | None = flag(
        "puts this variant of CMT into the config, whatever its backbone", choices=_VARIANTS
    )
    backbone: str | None = flag(
        "puts this timm model, with its own weights, in the place of CMT", "NAME", str
    )
    finetune: StrPath | None = flag(
        "start from a trained model; classes keep their weights by name",
        "WORK_DIR|FILE",
        os.fspath,
    )
    max_time: float | str | None = flag(
        "fit the whole schedule, and the last evaluation, into a time such as 45m or 1h30m",
        "TIME",
        duration,
    )
    epochs: int | None = flag("warm-up and decay scale with it", "N", positive_int)
    patience: int | None = flag(
        "evaluate every epoch, and stop after N evaluations in a row without a better score",
        "N",
        positive_int,
    )
    lr: float | None = flag("the peak learning rate", "RATE", positive_float)
    batch_size: int | None = flag("per device", "N", positive_int)
    crop_size: int | None = flag(
        "the side of the square crops that a light config trains on", "SIDE", positive_int
    )
    accumulate: int | None = flag(
        "pass each batch through the model in N parts, to save memory", "N", positive_int
    )
    seed: int | None = flag("by default, a random one", "N", values.seed)
    amp: bool | str | None = flag(
        "mixed precision; alone, fp16 on CUDA and bf16 on a CPU",
        nargs="?",
        const="auto",
        choices=["auto", "fp16", "bf16"],
    )
    auto_scale_lr: bool = switch("scale the learning rate with the total batch")
    resume: bool | StrPath | None = flag(
        "continue a run; alone, from the work directory's last checkpoint",
        "CHECKPOINT",
        os.fspath,
        nargs="?",
        const="auto",
    )


@dataclass(frozen=True)
class PretrainOptions(_WithPaths):
    images: Paths = ()
    _: KW_ONLY
    work_dir: StrPath = flag("where to write", "DIR", Path, required=True)
    data: Paths | None = flag(
        "labelled boxes, on which a whole detector then learns", "DIR", Path, nargs="+"
    )
    arch: str | None = flag("the variant of CMT; by default, micro", choices=_VARIANTS)
    teacher: str = flag(
        "a timm model, or local-dir:FOLDER; by default, MobileNetV4-small",
        "NAME",
        str,
        default="mobilenetv4_conv_small.e2400_r224_in1k",
    )
    pretrained: StrPath | None = flag(
        "weights to go on from; by default, random ones", "FILE|DIR|URL|shipped", os.fspath
    )
    steps: int | Sequence[int] | None = flag(
        "the length of each stage", "N", positive_int, nargs="+"
    )
    decay: float = flag(
        "the last share of the steps, over which the rate falls to zero; by default, 0.3",
        "SHARE",
        values.fraction,
        default=0.3,
    )
    skip_image_check: bool = same_flag(TrainOptions, "skip_image_check")
    max_time: float | str | None = same_flag(TrainOptions, "max_time")
    epochs: int | None = same_flag(TrainOptions, "epochs")
    batch_size: int | None = same_flag(TrainOptions, "batch_size")
    seed: int | None = same_flag(TrainOptions, "seed")
    amp: bool | str | None = same_flag(TrainOptions, "amp")
    resume: bool = switch("continue the run in the work directory")
    device: str | None = same_flag(TrainOptions, "device")
    workers: int | None = same_flag(TrainOptions, "workers")
    verbose: bool = same_flag(TrainOptions, "verbose")
    launcher: str = same_flag(TrainOptions, "launcher")
    cfg_options: Mapping[str, Any] | None = same_flag(TrainOptions, "cfg_options")

    def _argument(self, name: str, value: Any) -> list[str]:
        return super()._argument(name, value) if value else []  # --data alone is enough


@dataclass(frozen=True)
class EvaluateOptions(RunOptions):
    model: StrPath
    checkpoint: StrPath | None = None
    _: KW_ONLY
    split: str | None = flag(
        "of the data; by default, val. `all` is the whole of an export without splits. One without "
        "labels, such as COCO's test-dev, gets its results written",
        choices=[*_SPLITS, TEST_DEV],
    )
    out: StrPath | None = flag(
        "pickle the detections, or save the masks as PNG", "FILE.pkl|DIR", os.fspath
    )
    show: bool = switch("show each result in a window")
    show_dir: StrPath | None = flag("save each result as a picture", "DIR", os.fspath)
    wait_time: float = flag("seconds per window", "S", float, default=2)
    tta: bool = switch("test-time augmentation")
    onnx: StrPath | None = flag("score this export of the run", "FILE", Path)


@dataclass(frozen=True, kw_only=True)
class ExamineOptions(DeviceOptions):
    """The options that `review` and `compare` share, which choose the data and the device."""

    data: Paths | None = same_flag(RunOptions, "data")
    format: str | None = same_flag(RunOptions, "format")
    split: str | None = flag(
        "of the data; by default, val. `all` is the whole of an export without splits",
        choices=_SPLITS,
    )


@dataclass(frozen=True)
class ReviewOptions(ExamineOptions):
    model: StrPath
    _: KW_ONLY
    checkpoint: StrPath | None = same_flag(ModelOptions, "checkpoint")
    out: StrPath | None = flag("by default, review/ in the work directory", "DIR", Path)


@dataclass(frozen=True)
class CompareOptions(_WithPaths, ExamineOptions):
    runs: Paths
    _: KW_ONLY
    out: StrPath | None = flag("by default, work_dirs/compare", "DIR", Path)


@dataclass(frozen=True)
class ExportOptions(ModelOptions):
    model: StrPath
    out: StrPath
    _: KW_ONLY
    resize: bool = flag(
        "for ONNX: run each image at the size that it has; you then scale it yourself",
        default=True,
        action="store_false",
        spelled="--no-resize",
    )
    standard_ops: bool = switch("for ONNX: use no operator that only ONNX Runtime has")
    portable: bool = switch(
        "for ONNX: standard operators, a batch of images of one fixed size, and no NMS"
    )
    batch_size: int | None = flag(
        "with --portable: fixes the batch too; by default, the file takes any", "N", positive_int
    )
    int8: bool = switch("for ONNX: smaller and faster, and less exact")
    images: StrPath | None = flag(
        "for ONNX: to check and calibrate on; by default, the run's", "DIR", Path
    )


@dataclass(frozen=True, kw_only=True)
class PredictorOptions(RunningOptions, ModelOptions, BandOptions):
    batch_size: int = flag(
        "images or tiles in one pass through the model; by default, 1", "N", positive_int, default=1
    )
    tile: bool | int | Sequence[int] | None = flag(
        "cut large images into tiles: of SIDE, of W H or, alone, as the training images were; "
        "a model that was trained with --tile does so by itself",
        "SIDE",
        positive_int,
        nargs="*",
    )
    overlap: float = flag("of tiles; by default, 0.25", "F", float, default=0.25)
    scale: float | None = flag("resizes tiles; by default, as in training", "F", float)
    threshold: float | None = flag(
        "the least score of an object that is drawn, counted or written as a label; by default, "
        "the best on validation",
        "F",
        float,
    )


@dataclass(frozen=True, kw_only=True)
class TrackOptions(Options):
    track: bool = switch("give objects ids that last from frame to frame, and count each one once")


@dataclass(frozen=True, kw_only=True)
class ServeOptions(Options):
    host: str = flag(
        "the address to listen on; by default, 127.0.0.1. Any but a loopback one needs a token in "
        "the variable CMT_DENSE_TOKEN",
        "ADDRESS",
        str,
        default="127.0.0.1",
    )
    port: int = flag("by default, 8000; 0 takes a free one", "N", count, default=8000)
    max_bytes: int = flag(
        "of a request's body; by default, 64 MB", "N", positive_int, default=64_000_000
    )
    max_pixels: int = flag(
        "of an image; by default, 70 million", "N", positive_int, default=70_000_000
    )
    max_waiting: int = flag(
        "the requests that may wait for the model; by default, 64", "N", count, default=64
    )
