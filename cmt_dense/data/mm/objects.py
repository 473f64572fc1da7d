"""mmdet's COCO data set, with categories matched to the model's classes by name."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from mmdet import datasets
from mmengine.logging import MMLogger

from cmt_dense.data.labels.collector import turned_box
from cmt_dense.data.labels.objects import CocoFile
from cmt_dense.data.mm.jitter import WithJitter
from cmt_dense.data.mm.load_image import WithOurImageReader
from cmt_dense.data.mm.windows import Windows
from cmt_dense.data.names import match_class
from cmt_dense.data.problems import summarise
from cmt_dense.data.split import ObjectSplit
from cmt_dense.errors import UserError
from cmt_dense.structures import Record, Sample


class CocoDataset(WithJitter, WithOurImageReader, datasets.CocoDataset):
    """A data set of objects. Label i is `metainfo["classes"][i]`, whatever the file's ids.

    `subset`, which --data sets, picks a part of the data, several batches, or a side of a holdout.
    `windows`, which --tile sets, makes each sample a window of an image.
    """

    def __init__(
        self,
        *args: Any,
        subset: Mapping[str, Any] | None = None,
        windows: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.subset = subset
        self.windows = Windows.from_config(windows)
        super().__init__(*args, **options)

    @property
    def split(self) -> ObjectSplit:
        return ObjectSplit.from_config(self.ann_file, self.data_prefix["img"], self.subset)

    def load_data_list(self) -> list[dict[str, Any]]:
        coco = self._read()
        files = self._files(coco)
        classes = list(self._metainfo["classes"])
        self._check(coco, classes)
        # mmdet's visualizer needs a colour for every class.
        palette = self._metainfo["palette"]
        if isinstance(palette, list):
            self._metainfo["palette"] = list(islice(cycle(palette), len(classes)))

        # The inherited parse_data_info and filter_data read these three.
        self.cat_ids = [coco.id_of(name) for name in classes]
        self.cat2label = {number: label for label, number in enumerate(self.cat_ids)}
        self.cat_img_map = defaultdict(list)
        by_image = defaultdict(list)
        for annotation in coco.annotations:
            by_image[annotation["image_id"]].append(annotation)
            self.cat_img_map[annotation["category_id"]].append(annotation["image_id"])
        return [
            self.parse_data_info(
                {
                    "raw_img_info": {**image, "img_id": image["id"]},
                    "raw_ann_info": by_image[image["id"]],
                }
            )
            | {"img_path": str(file)}
            for image, file in zip(coco.images, files, strict=True)
        ]

    def parse_data_info(self, raw_data_info: dict[str, Any]) -> Any:
        """Keeps the objects under a pixel thick, which mmdet drops, unless there is a filter."""
        annotations = raw_data_info["raw_ann_info"]
        if not self.filter_cfg:
            annotations = list(map(_at_least_a_pixel, annotations))
        return super().parse_data_info(raw_data_info | {"raw_ann_info": annotations})

    def filter_data(self) -> list[dict[str, Any]]:
        kept = super().filter_data()
        summary = f"{self.split}: using {len(kept)} of {len(self.data_list)} images"
        if empty := sum(not image["instances"] for image in kept):
            summary += f", with the {empty} that have no objects"
        if len(kept) < len(self.data_list):
            summary += f"; filter_cfg={dict(self.filter_cfg)} drops those without objects, or tiny"
        if not kept:
            raise UserError(summary)
        MMLogger.get_current_instance().info(summary)
        return self.windows.over_objects(kept) if self.windows else kept

    def get_data_info(self, idx: int) -> dict[str, Any]:
        record = super().get_data_info(idx)
        return self.windows.draw(record) if self.windows else record

    def samples(self) -> list[Sample]:
        coco = self._read()
        return coco.samples(self.metainfo["classes"], self._files(coco))

    def _read(self) -> CocoFile:
        steps = self.pipeline.transforms
        return self.split.read(masks=any(getattr(step, "with_mask", False) for step in steps))

    def labels_by_sample(self) -> list[np.ndarray]:
        """Returns each sample's non-ignored labels. For a window, those of all it may reach."""
        found = []
        for record in map(super().get_data_info, range(len(self))):
            objects = record["choices"][0][1] if self.windows else record["instances"]
            found.append(np.array([x["bbox_label"] for x in objects if not x["ignore_flag"]], int))
        return found

    def _check(self, coco: CocoFile, classes: list[str]) -> None:
        labelled = coco.labelled_classes()
        unknown = [name for name in labelled if not match_class(name, classes)]
        if unknown and unknown == labelled:
            raise UserError(
                f"{coco.path}: none of its {len(labelled)} classes ({', '.join(labelled[:3])}) is "
                f"among the model's {len(classes)} ({', '.join(classes[:3])}). "
                "To train on its classes, pass --data to train"
            )
        logger = MMLogger.get_current_instance()
        if unknown:
            logger.warning(f"{coco.path}: ignoring classes the model lacks: {', '.join(unknown)}")
        if coco.problems:
            logger.warning(f"{self.split} has flawed labels.\n{summarise(coco.problems)}")

    def _files(self, coco: CocoFile) -> list[Path]:
        files = self.split.files_of(coco)
        if missing := [i["file_name"] for i, f in zip(coco.images, files, strict=True) if not f]:
            raise UserError(
                f"{coco.path}: {len(missing)} of its images are not in {self.split.images}, "
                f"such as {', '.join(missing[:3])}"
            )
        return [file for file in files if file]


def _at_least_a_pixel(annotation: Record) -> Record:
    x, y, width, height = annotation["bbox"]
    if min(width, height) >= 1:
        return annotation
    across, down = max(width, 1), max(height, 1)
    x, y = x + (width - across) / 2, y + (height - down) / 2
    is_outlined = annotation.get("segmentation") and isinstance(annotation["segmentation"], list)
    outline = {"segmentation": [turned_box(x, y, x + across, y + down)]} if is_outlined else {}
    return annotation | {"bbox": [x, y, across, down]} | outline
