"""Records which images a model was trained on, so that fine-tuning can find them in its val."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
from mmengine.config import Config

from cmt_dense.data.checks.images import look_alikes
from cmt_dense.data.checks.scans import thumbnails_of
from cmt_dense.data.near_copies import near_copies_among
from cmt_dense.data.problems import Problem, summarise
from cmt_dense.files import write_atomically
from cmt_dense.run_files import SEEN_FILE
from cmt_dense.runs.record import Facts, Note
from cmt_dense.tasks.data import LEAKED, NEARLY_LEAKED, data_of

_INHERITED_LEAK = "Val images that the starting weights were trained on, which flatter the score"


def check_lineage(cfg: Config, start: Facts) -> list[Note]:
    """Returns warnings if `start`, the starting checkpoint, may have been trained on val images."""
    if (inherited := start.training_thumbnails()) is None:
        text = "does not record its training images, so val may hold some of them"
        return [Note(f"{start.source} {text}")]
    if not len(inherited):
        return []
    files, asked = _thumbnails(cfg, "val")
    seen = [Problem(_INHERITED_LEAK, str(files[n])) for n in look_alikes(inherited, asked)]
    return [Note(summarise(seen)), LEAKED] if seen else []


def check_unseen(cfg: Config, model: Facts) -> list[Note]:
    """Returns a caveat if the images to test are, or are much like, those that the model saw."""
    split = data_of(cfg).split_of(cfg, "test")
    if split is None or (seen := model.training_thumbnails()) is None or not len(seen):
        return []
    asked = thumbnails_of(split.files())[1]
    if same := len(look_alikes(seen, asked)):
        text = f"The model was trained on {same} of these images, so these figures are too good"
        return [Note(text, is_caveat=True)]
    return [NEARLY_LEAKED] if near_copies_among(seen, asked) else []


def knows_its_images(model: Facts) -> bool:
    return model.training_thumbnails() is not None


def seen_among(model: Facts, files: Sequence[Path]) -> int:
    """Returns how many of `files` the model was trained on, as far as its run recorded that."""
    if (seen := model.training_thumbnails()) is None or not len(seen):
        return 0
    return len(list(look_alikes(seen, thumbnails_of(files)[1])))


def write_lineage(cfg: Config, start: Facts) -> None:
    seen = _thumbnails(cfg, "train")[1]
    if (inherited := start.training_thumbnails()) is not None and len(inherited):
        distinct = {each.tobytes(): each for each in (*inherited, *seen)}
        seen = np.stack(list(distinct.values()))
    if len(seen):
        np.savez(packed := BytesIO(), thumbnails=seen)
        write_atomically(Path(cfg.work_dir, SEEN_FILE), packed.getvalue())


def _thumbnails(cfg: Config, phase: str) -> tuple[list[Path], np.ndarray]:
    split = data_of(cfg).split_of(cfg, phase)
    return thumbnails_of([] if split is None else split.files())
