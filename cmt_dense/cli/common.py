"""Flags and output that several commands share."""

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cmt_dense.compat.environment import require_working


class _KeyValues(argparse.Action):
    """mmengine's DictAction, imported only once the flag is given."""

    def __call__(self, *args: Any, **options: Any) -> None:
        require_working()
        from mmengine.config import DictAction

        DictAction(self.option_strings, self.dest)(*args, **options)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _label(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"must be from 0 to {2**16 - 1}, not {text!r}")
    return int(text)


def add_image_size(parser: argparse.ArgumentParser, **options: Any) -> None:
    parser.add_argument("--image-size", nargs=2, type=positive_int, metavar=("W", "H"), **options)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"must be from 0 to {2**31 - 1}, not {text!r}")
    return int(text)


def _share(text: str) -> float:
    if not re.fullmatch(r"0?\.\d*[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"must be between 0 and 1, such as 0.2, not {text!r}")
    return float(text)


def add_holdout_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--val-share",
        type=_share,
        metavar="F",
        help="for data with no val split: the share to set aside; by default, 0.2",
    )
    parser.add_argument(
        "--split-seed", type=seed, metavar="N", help="draws that share; by default, 0"
    )


def add_mask_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--classes",
        nargs="+",
        metavar="NAME",
        help="for masks: the names in order of label, their number, or a file of names or colours",
    )
    parser.add_argument(
        "--ignore-index",
        type=_label,
        metavar="N",
        help="for masks: the unlabelled value; by default, 255",
    )


def add_cfg_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action=_KeyValues,
        default={},
        metavar="KEY=VALUE",
        help="changes to the config, such as model.backbone.with_cp=True",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        help="such as cpu, cuda, cuda:1 or mps; by default, a GPU that the model can use",
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a config file, a shipped config's name or a work directory")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="COCO, YOLO or VOC labels; images and masks; or a folder for each class",
    )
    add_mask_arguments(parser)
    parser.add_argument(
        "--max-objects",
        type=positive_int,
        metavar="N",
        help="the most that a detector keeps, and that AP counts, in an image; by default, 100",
    )
    parser.add_argument(
        "--skip-image-check",
        action="store_true",
        help="do not decode every image first; for a large set that has passed `check`",
    )
    parser.add_argument("--work-dir", type=Path, metavar="DIR", help="where to write")
    add_image_size(parser, help="the size that images are scaled to fit, keeping their shape")
    add_device(parser)
    add_cfg_options(parser)
    parser.add_argument("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none")
    parser.add_argument(
        "--local-rank", "--local_rank", type=int, default=0, help="set by launchers"
    )


def print_outcome(folder: Path, metrics: Mapping[str, Any], caveats: Sequence[str] = ()) -> None:
    from mmengine.dist import is_main_process

    if not is_main_process():
        return
    for kind, label in (("bbox", "box"), ("segm", "mask")):
        key = f"coco/{kind}_mAP"
        if key in metrics and f"{key}_50" in metrics:
            print(f"COCO {label} mAP {metrics[key]:.3f}, AP50 {metrics[f'{key}_50']:.3f}")
    if "mIoU" in metrics:
        print(f"mIoU {metrics['mIoU']:.2f}, pixel accuracy {metrics['aAcc']:.2f}")
    if "accuracy/top1" in metrics:
        ranks = (k for k in (1, 5) if f"accuracy/top{k}" in metrics)
        print("Accuracy:", ", ".join(f"top-{k} {metrics[f'accuracy/top{k}']:.2f}" for k in ranks))
    for caveat in caveats:
        print(f"Warning: {caveat}")
    print(f"Results are in {folder}")
