"""mmdet's COCO data set, with categories matched to the model's classes by name."""

from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from mmdet import datasets
from mmengine.logging import MMLogger

from cmt_dense.data.coco_file import CocoFile, read_coco
from cmt_dense.errors import UserError


class CocoDataset(datasets.CocoDataset):
    """Label i is `metainfo["classes"][i]`, whatever the ids and order in the file."""

    def load_data_list(self) -> list[dict[str, Any]]:
        masks = any(getattr(step, "with_mask", False) for step in self.pipeline.transforms)
        coco = read_coco(Path(self.ann_file), masks)
        classes = list(self._metainfo["classes"])
        self._check(coco, classes)
        # mmdet's visualizer needs a colour for every class.
        palette = self._metainfo["palette"]
        if isinstance(palette, list):
            self._metainfo["palette"] = list(islice(cycle(palette), len(classes)))

        # The inherited parse_data_info and filter_data read these three.
        self.cat_ids = [coco.category_ids.get(name) for name in classes]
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
            for image in coco.images
        ]

    def filter_data(self) -> list[dict[str, Any]]:
        kept = super().filter_data()
        summary = f"{self.ann_file}: using {len(kept)} of {len(self.data_list)} images"
        if len(kept) < len(self.data_list):
            summary += f"; filter_cfg={dict(self.filter_cfg)} drops the empty or tiny ones"
        if not kept:
            raise UserError(summary)
        MMLogger.get_current_instance().info(summary)
        return kept

    def _check(self, coco: CocoFile, classes: list[str]) -> None:
        folder = Path(self.data_prefix["img"])
        files = (image["file_name"] for image in coco.images)
        if missing := [name for name in files if not (folder / name).is_file()]:
            raise UserError(
                f"{coco.path}: {len(missing)} of its images are not in {folder}, "
                f"such as {', '.join(missing[:3])}"
            )
        labelled = coco.labelled_classes()
        unknown = [name for name in labelled if name not in classes]
        if unknown and unknown == labelled:
            raise UserError(
                f"{coco.path}: none of its {len(labelled)} classes ({', '.join(labelled[:3])}) is "
                f"among the model's {len(classes)} ({', '.join(classes[:3])}). "
                "To train on its classes, pass --data to train"
            )
        logger = MMLogger.get_current_instance()
        if unknown:
            logger.warning(f"{coco.path}: ignoring classes the model lacks: {', '.join(unknown)}")
        if coco.skipped:
            logger.warning(
                f"{coco.path}: skipped {len(coco.skipped)} annotation(s), "
                f"such as {'; '.join(coco.skipped[:3])}"
            )
