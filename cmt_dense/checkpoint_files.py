"""Finds the checkpoints in a work directory. The backbone needs this too, to load from one."""

import re
from pathlib import Path, PureWindowsPath

from cmt_dense.errors import UserError

BEST_FILE = "best.pth"
POINTER_FILE = "last_checkpoint"
# What `pretrain` writes: a folder for each stage, and the weights of the last one that finished.
STAGES = ("backbone", "detector")
WEIGHTS_FILE = "weights.safetensors"


def starting_weights(folder: Path) -> Path:
    """The file that a work directory of `train` or `pretrain` stands for, as a start."""
    stages = [folder / name for name in STAGES if numbered_checkpoints(folder / name)]
    if (folder / WEIGHTS_FILE).is_file() and (stages or not numbered_checkpoints(folder)):
        return folder / WEIGHTS_FILE
    return last_checkpoint(stages[-1] if stages and not numbered_checkpoints(folder) else folder)


def last_checkpoint(folder: Path) -> Path:
    if (folder / POINTER_FILE).is_file():
        # mmengine's tools expect an absolute path, which is stale once the folder is moved or
        # copied. A Windows path splits at either kind of slash.
        text = (folder / POINTER_FILE).read_text(encoding="utf-8", errors="replace")
        if (path := folder / PureWindowsPath(text.strip()).name).is_file():
            return path
    # People copy some of a run's files and not others.
    if found := numbered_checkpoints(folder):
        return found[-1]
    if (folder / BEST_FILE).is_file():
        return folder / BEST_FILE
    raise UserError(f"{folder}: holds no checkpoint of a run")


def numbered_checkpoints(folder: Path) -> list[Path]:
    """The newest comes last."""
    found = [p for p in folder.glob("*.pth") if re.fullmatch(r"(epoch|iter|step)_\d+", p.stem)]
    return sorted(found, key=lambda p: (p.stem.startswith("step"), int(p.stem.partition("_")[2])))
