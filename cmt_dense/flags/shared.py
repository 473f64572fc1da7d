"""The options that several commands take. None leaves the config as it is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cmt_dense.flags.declaring import KeyValues, StrPath, flag, switch
from cmt_dense.flags.values import mask_value, positive_int, seed, share


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    device: str | None = flag(
        "such as cpu, cuda, cuda:1 or mps; by default, a GPU that the model can use"
    )


@dataclass(frozen=True, kw_only=True)
class ConfigOptions:
    image_size: Sequence[int] | None = flag(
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


@dataclass(frozen=True, kw_only=True)
class ModelOptions(ConfigOptions):
    checkpoint: StrPath | None = flag("by default, the run's last", "FILE")


@dataclass(frozen=True, kw_only=True)
class MaskOptions:
    classes: Sequence[str] | None = flag(
        "for masks: the names in order of label, their number, or a file of names or colours",
        "NAME",
        str,
        nargs="+",
    )
    ignore_index: int | None = flag(
        "for masks: the unlabelled value; by default, 255", "N", mask_value
    )


@dataclass(frozen=True, kw_only=True)
class SplitOptions:
    val_share: float | None = flag(
        "for data with no val split: the share to set aside; by default, 0.2", "F", share
    )
    split_seed: int | None = flag("draws that share; by default, 0", "N", seed)


@dataclass(frozen=True, kw_only=True)
class RunOptions(DeviceOptions, ConfigOptions, MaskOptions):
    data: StrPath | None = flag("labelled objects, images and masks, or class folders", "DIR", Path)
    work_dir: StrPath | None = flag("where to write", "DIR", Path)
    skip_image_check: bool = switch(
        "do not decode every image first; for a large set that has passed `check`"
    )
    launcher: str = flag(
        "what started the processes", default="none", choices=["none", "pytorch", "slurm", "mpi"]
    )
