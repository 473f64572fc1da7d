"""A folder of images and masks, as an mmseg data set."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmcv.transforms import BaseTransform
from mmengine.logging import print_log
from mmseg.datasets import BaseSegDataset

from cmt_dense.data.formats import mask_folders
from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.labels.mask_labels import MaskCoding
from cmt_dense.data.labels.named_masks import size_of
from cmt_dense.data.mm.jitter import WithJitter
from cmt_dense.data.mm.load_image import WithOurImageReader
from cmt_dense.data.mm.windows import Windows
from cmt_dense.data.split import ListedSplit
from cmt_dense.media.masks import IGNORED
from cmt_dense.structures import Sample


class MaskFolderDataset(WithJitter, WithOurImageReader, BaseSegDataset):
    """One split of the folder `data_root`. Its pipeline reads the masks with `LoadMask`.

    `metainfo` holds `classes`, and may hold `mask_values`, each class's value in the masks (by
    default 0, 1, …), and `mask_ignored`, the values that count for nothing (by default 255).
    With `mask_colours`, those values are colours, as 0xRRGGBB. `subset`, which --data sets, picks a
    side of a holdout. `windows`, which --tile sets, makes each sample a window of an image.
    """

    def __init__(
        self,
        data_root: str,
        split: str,
        subset: Mapping[str, Any] | None = None,
        windows: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.split = split
        self.subset = subset
        self.windows = Windows.from_config(windows)
        super().__init__(data_root=data_root, **options)

    def load_data_list(self) -> list[dict[str, Any]]:
        labels = MaskCoding.from_metainfo(self.metainfo)
        split = ListedSplit[Pair].from_config(
            mask_folders.FORMAT, self.data_root, self.split, self.subset
        )
        pairs = split.read()
        print_log(f"{split.name} split: {len(pairs)} images. {labels.describe()}", "current")
        records: list[dict[str, Any]] = [
            {"img_path": str(image), "seg_map_path": str(mask), "mask": mask, "seg_fields": []}
            for image, mask in pairs
        ]
        return self.windows.over_masks(records, labels) if self.windows else records

    def get_data_info(self, idx: int) -> dict[str, Any]:
        record = {**super().get_data_info(idx), "labels": MaskCoding.from_metainfo(self._metainfo)}
        return self.windows.draw(record) if self.windows else record

    def samples(self) -> list[Sample]:
        coding = MaskCoding.from_metainfo(self.metainfo)
        records = map(self.get_data_info, range(len(self)))
        pairs = (Pair(Path(record["img_path"]), record["mask"]) for record in records)
        return [coding.sample(pair, size_of(pair.mask)) for pair in pairs]


class LoadMask(BaseTransform):
    """Reads a mask as class indices. mmseg's own loader would overflow on 16-bit labels."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        labels = results["labels"]
        mask = results.get("mask") or Path(results["seg_map_path"])
        if window := results.get("window"):
            key = (results["img_path"], labels)
            results["gt_seg_map"] = window.cut(key, lambda: labels.read(mask), fill=IGNORED)
        else:
            results["gt_seg_map"] = labels.read(mask)
        results["seg_fields"].append("gt_seg_map")
        return results
