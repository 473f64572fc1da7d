"""Names the files of a work directory, and finds its checkpoints.

It lies outside `runs` because lower layers need it: the backbone to load weights from a run, and
the data readers to skip a run's folder.
"""

import re
from pathlib import Path, PureWindowsPath

from cmt_dense.errors import UserError
from cmt_dense.files import head

RUN_FILE = "run.json"
METRICS_FILE = "metrics.json"
PLOT_FILE = "training.png"
SPLIT_FILE = "split.json"
SEEN_FILE = "trained_on.npz"
MEDIA_INDEX_FILE = "media_index.json"
# A run keeps these up to date, and so it must not start where a user has a file of such a name.
RUN_FILES = (RUN_FILE, METRICS_FILE, PLOT_FILE, SPLIT_FILE, SEEN_FILE, MEDIA_INDEX_FILE)
BEST_FILE = "best.pth"
POINTER_FILE = "last_checkpoint"
# What `pretrain` writes: a folder for each stage, and the weights of the last one that finished.
STAGES = ("backbone", "detector")
WEIGHTS_FILE = "weights.safetensors"


def is_work_dir(folder: Path) -> bool:
    """Whether a cmt-dense training has started in this folder."""
    return bool(re.match(r'{\s*"format": \d+,.*"config": {', head(folder / RUN_FILE), re.DOTALL))


def is_log_folder(parent: Path, name: str) -> bool:
    """Whether `parent / name` is the log folder that mmengine makes each time a command starts."""
    return bool(re.fullmatch(r"\d{8}_\d{6}", name)) and (parent / name / f"{name}.log").is_file()


def starting_weights(folder: Path) -> Path:
    """Returns the weights file to start from, in a work directory of `train` or `pretrain`."""
    stages = [folder / name for name in STAGES if numbered_checkpoints(folder / name)]
    own = numbered_checkpoints(folder)
    if (folder / WEIGHTS_FILE).is_file() and (stages or not own):
        return folder / WEIGHTS_FILE
    return last_checkpoint(stages[-1] if stages and not own else folder)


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
    """Returns the folder's epoch_N, iter_N and step_N checkpoints, oldest first."""
    found = [p for p in folder.glob("*.pth") if re.fullmatch(r"(epoch|iter|step)_\d+", p.stem)]
    return sorted(found, key=lambda p: (p.stem.startswith("step"), int(p.stem.partition("_")[2])))
