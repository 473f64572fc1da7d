"""Folders of classes, and CIFAR, as mmpretrain data sets."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.logging import print_log
from mmpretrain.datasets import CIFAR10, CIFAR100, BaseDataset, ImageNet

from cmt_dense.data.formats import class_folders
from cmt_dense.data.formats.class_folders import Example, in_label_order
from cmt_dense.data.mm.load_image import WithOurImageReader
from cmt_dense.data.names import match_class
from cmt_dense.data.split import ListedSplit
from cmt_dense.errors import UserError
from cmt_dense.media.images import read_header
from cmt_dense.structures import Sample

CIFARS = {10: CIFAR10, 100: CIFAR100}


class ClassFolderDataset(WithOurImageReader, BaseDataset):
    """One split of the folder `data_root`.

    `metainfo` holds `classes`, and also `class_folders` if the folders have other names than the
    classes. Without `metainfo`, the classes are the split's own. `subset`, which --data sets, picks
    a side of a holdout.
    """

    def __init__(
        self, data_root: str, split: str, subset: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        self.split = ListedSplit[Example].from_config(
            class_folders.FORMAT, data_root, split, subset
        )
        super().__init__(ann_file="", data_root=data_root, **options)

    def load_data_list(self) -> list[dict[str, Any]]:
        if not self.CLASSES:
            self._metainfo.update(metainfo_for(in_label_order(self.split.whole())))
        labels = {folder: label for label, folder in enumerate(folders_in(self._metainfo))}
        examples = self.split.read()
        for folder in {each.folder for each in examples} - labels.keys():
            labels |= {folder: labels[known]} if (known := match_class(folder, labels)) else {}
        if stray := next((each for each in examples if each.folder not in labels), None):
            raise UserError(f"{stray.image}: its class, {stray.folder}, is not among the model's")
        count = len(self.CLASSES)
        print_log(f"{self.split.name} split: {len(examples)} images of {count} classes", "current")
        return [{"img_path": str(image), "gt_label": labels[folder]} for image, folder in examples]

    def samples(self) -> list[Sample]:
        samples = []
        for record in map(self.get_data_info, range(len(self))):
            image = Path(record["img_path"])
            samples.append(Sample(image, read_header(image).displayed, label=record["gt_label"]))
        return samples


class CifarDataset(WithOurImageReader, BaseDataset):
    """CIFAR-10 or CIFAR-100, for the same pipeline and BGR preprocessor as images from files.

    "val" reads the test set, as is the custom. mmpretrain checks each file's MD5 before it
    unpickles it.
    """

    def __init__(
        self, data_root: str, split: str, size: int, download: bool = False, **options: Any
    ) -> None:
        self.split = split
        self.reader = CIFARS[size]
        self.download = download
        options["metainfo"] = self.reader.METAINFO
        super().__init__(ann_file="", data_root=data_root, **options)

    def load_data_list(self) -> list[dict[str, Any]]:
        split = "train" if self.split == "train" else "test"
        try:
            stock = self.reader(self.data_root, split, download=self.download, lazy_init=True)
            records = stock.load_data_list()
        except (OSError, RuntimeError, AssertionError) as error:
            raise UserError(
                f"{Path(self.data_root, self.reader.base_folder)}: is missing or not as published"
                f"{f', and fetching it failed ({error})' if self.download else ''}. "
                f"Unpack {self.reader.url} in {self.data_root}"
            ) from error
        return [{"rgb": record["img"], "gt_label": record["gt_label"]} for record in records]


def find_cifars(folder: Path) -> dict[int, Path]:
    """Maps 10 and 100 to the `data_root` of that CIFAR, if `folder` is it or holds it."""
    return {
        size: root
        for size, reader in CIFARS.items()
        for root in (folder.resolve(), folder.resolve().parent)
        if (root / reader.base_folder).is_dir()
        and folder.resolve() in (root, root / reader.base_folder)
    }


def folders_in(metainfo: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(metainfo.get("class_folders") or metainfo["classes"])


def metainfo_for(folders: Sequence[str]) -> dict[str, Any]:
    """Returns the `metainfo` for class folders. ImageNet's, like n01440764, get English names."""
    names = imagenet_names()
    if len(folders) == len(names) and all(re.fullmatch(r"n\d{8}", name) for name in folders):
        return {"classes": names, "class_folders": tuple(folders)}
    return {"classes": tuple(folders)}


def imagenet_names() -> tuple[str, ...]:
    """Returns each ImageNet class's first name, with its label added if two classes share it."""
    names = [name.partition(",")[0] for name in ImageNet.METAINFO["classes"]]
    uses = Counter(names)
    return tuple(f"{name} ({n})" if uses[name] > 1 else name for n, name in enumerate(names))
