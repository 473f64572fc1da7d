"""Each image's labels beside its predictions, for `test --show-dir`.

The stock hooks read the image by themselves, wrongly for 16 bits and some EXIF rotations, and
their font lacks most scripts.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import get_rank, get_world_size
from mmengine.hooks import Hook

from cmt_dense.data.datasets.load_image import rule_of
from cmt_dense.data.files import IMAGE_SUFFIXES
from cmt_dense.data.media.images import read_image
from cmt_dense.tasks import task_of

_VIEWABLE = IMAGE_SUFFIXES - {".avif", ".heic", ".heif"}
_SIDES = (400, 1600)  # the least and most of an image's longer side


class PicturesHook(Hook):
    def __init__(self, folder: Path, threshold: float) -> None:
        self.folder = folder
        self.threshold = threshold
        self._names: set[str] = set()

    def after_test_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Sequence[Any] = ()
    ) -> None:
        dataset = runner.test_dataloader.dataset
        classes = dataset.metainfo["classes"]
        self.folder.mkdir(parents=True, exist_ok=True)
        for row, sample in enumerate(outputs):
            path = Path(sample.img_path)
            name = path.name
            if name in self._names:  # of an image in another folder
                number = (
                    batch_idx * get_world_size() + get_rank()
                ) * runner.test_dataloader.batch_size
                name = f"{path.stem}_{number + row}{path.suffix}"
            self._names.add(name)
            size = (sample.ori_shape[1], sample.ori_shape[0])
            image, side = read_image(path, size, rule_of(dataset)), int(np.clip(max(size), *_SIDES))
            picture = task_of(runner.cfg).compare(sample, image, classes, side, self.threshold)
            is_shown = path.suffix.lower() in _VIEWABLE
            picture.save(self.folder / (name if is_shown else f"{name}.jpg"))
