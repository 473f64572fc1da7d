"""A folder of images and masks, as an mmseg data set."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmengine.logging import print_log
from mmseg.datasets import BaseSegDataset

from cmt_dense.data.mask_folder import find_pairs, read_mask
from cmt_dense.data.mask_labels import IGNORED, Labels


class MaskFolderDataset(BaseSegDataset):
    """One split of the folder `data_root`. Its pipeline reads the masks with `LoadMask`.

    `metainfo` holds `classes`, and may hold `mask_values`, each class's value in the masks (by
    default 0, 1, …), and `mask_ignored`, the values that count for nothing (by default 255).
    """

    def __init__(self, data_root: str, split: str, **options: Any) -> None:
        self.split = split
        super().__init__(data_root=data_root, **options)

    def load_data_list(self) -> list[dict[str, Any]]:
        labels = Labels.from_metainfo(self.metainfo)
        pairs = find_pairs(Path(self.data_root), self.split)
        print_log(f"{self.split} split: {len(pairs)} images. {labels.describe()}", "current")
        return [
            {"img_path": str(image), "seg_map_path": str(mask), "seg_fields": []}
            for image, mask in pairs
        ]

    def get_data_info(self, idx: int) -> dict[str, Any]:
        return {**super().get_data_info(idx), "labels": Labels.from_metainfo(self._metainfo)}


class LoadMask(BaseTransform):
    """Reads a mask as class numbers. mmseg's loader would wrap 16-bit labels round."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        path, labels = Path(results["seg_map_path"]), results["labels"]
        values = read_mask(path)
        numbers = _lookup(labels)[values]
        if numbers.min() < 0:
            labels.check(dict.fromkeys(np.unique(values).tolist(), path))
        results["gt_seg_map"] = numbers.astype(np.uint8)
        results["seg_fields"].append("gt_seg_map")
        return results


@cache
def _lookup(labels: Labels) -> np.ndarray:
    table = np.full(2**16, -1, np.int16)
    table[list(labels.ignored)] = IGNORED
    table[list(labels.values)] = range(len(labels.values))
    return table
