"""What prediction must know about a run's data, recorded so that the data can go."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmt_dense.data.files import IMAGE_SUFFIXES
from cmt_dense.data.images import Size, read_header
from cmt_dense.data.split import Split
from cmt_dense.engine.config_tree import is_classifier
from cmt_dense.engine.data_checks import split_of
from cmt_dense.errors import UserError

_MOST_IMAGES = 201


def record_facts(cfg: Config, dataset: Any) -> None:
    """`dataset` is the training set."""
    if is_classifier(cfg):
        return
    cfg.update(typical_image=typical_size(dataset), category_ids=None)
    classes = dataset.metainfo.get("classes") or ()
    # Results are scored against val, where its ids differ from train's.
    for split in (split_of(cfg, "val"), split_of(cfg, "train")):
        if isinstance(split, Split):
            ids = list(map(split.parse().id_of, classes))
            if None not in ids:
                cfg.category_ids = ids
                return


def typical_size(dataset: Any) -> Size | None:
    """That of the image of median area."""
    while not hasattr(dataset, "get_data_info") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    sizes = []
    for index in range(0, len(dataset), len(dataset) // _MOST_IMAGES + 1):
        record = dataset.get_data_info(index) if hasattr(dataset, "get_data_info") else {}
        if "width" in record:
            sizes.append((int(record["width"]), int(record["height"])))
        elif (path := Path(record.get("img_path") or "")).suffix.lower() in IMAGE_SUFFIXES:
            with suppress(UserError):  # the checks, or the loader, name it
                sizes.append(read_header(path).displayed)
    sizes.sort(key=lambda size: (size[0] * size[1], size))
    return sizes[len(sizes) // 2] if sizes else None
