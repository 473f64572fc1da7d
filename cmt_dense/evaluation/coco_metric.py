"""COCO's twelve figures, exactly as pycocotools gives them, and AP per class."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.logging import MMLogger
from terminaltables import AsciiTable

from cmt_dense.data.problems import printable
from cmt_dense.data.split import ObjectSplit
from cmt_dense.errors import UserError
from cmt_dense.evaluation.matching import AT_50, AT_75
from cmt_dense.evaluation.objects import ObjectRow, ObjectScorer
from cmt_dense.evaluation.scorer import ScorerMetric
from cmt_dense.structures import COCO_MOST_OBJECTS, Detections, Record, Sample
from cmt_dense.tasks.data.objects import IOU_TYPES
from cmt_dense.tasks.object_limits import room_for


@dataclass
class _Result:  # not a tuple, which mmengine would take apart
    image_id: Any
    row: ObjectRow


class CocoMetric(ScorerMetric):
    """Reports `coco/bbox_mAP`, COCO's other figures and `coco/bbox_AP/<class>`; `segm` likewise.

    `coco/bbox_threshold` is the score threshold with the best F1 at IoU 0.5. `bbox_F1` is that F1.

    mmdet's own metric counts recall at 100, 300 and 1000 detections, lets mask AP per class
    overwrite box AP, and returns nothing where there are no detections.

    Args:
        metric: "bbox", "segm" or a list of them.
        outfile_prefix: Also writes COCO results to `<prefix>.bbox.json` and `<prefix>.segm.json`.
        format_only: Writes those files and computes nothing, for a split without labels.
        max_objects: The most detections of a class that count in an image. By default it is
            COCO's 100, unless an image has more labels of one class. The keys that end in `@100`
            end in this number.
        subset: As for `CocoDataset`.
        images: The folder of the images, for labels that do not give their sizes.
    """

    default_prefix = "coco"
    scorer: ObjectScorer

    def __init__(
        self,
        ann_file: str,
        metric: str | Sequence[str] = "bbox",
        outfile_prefix: str | None = None,
        format_only: bool = False,
        collect_device: str = "cpu",
        prefix: str | None = None,
        max_objects: int | None = None,
        subset: Mapping[str, Any] | None = None,
        images: str = "",
    ) -> None:
        super().__init__(collect_device=collect_device, prefix=prefix)
        self.kinds = [metric] if isinstance(metric, str) else list(metric)
        if not set(self.kinds) <= set(IOU_TYPES):
            raise UserError(f"CocoMetric: metric must be among {IOU_TYPES}, not {metric!r}")
        if format_only and outfile_prefix is None:
            raise UserError("CocoMetric: format_only needs an outfile_prefix to write to")
        self.outfile_prefix = outfile_prefix
        self.format_only = format_only
        self.truth = ObjectSplit.from_config(ann_file, images, subset).read("segm" in self.kinds)
        fullest = self.truth.fullest(itemgetter("image_id", "category_id"))
        needed = room_for(fullest) if fullest > COCO_MOST_OBJECTS else COCO_MOST_OBJECTS
        self.max_objects = max_objects or needed

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for tested in data_samples:
            sample = self._samples[tested["img_id"]]
            if tested.get("img_path"):
                sample = replace(sample, image=Path(tested["img_path"]))
            instances = dict(tested["pred_instances"])
            if "segm" not in self.kinds:
                instances.pop("masks", None)
            found = Detections.of(instances, sample.size, self.scorer.classes)
            labels = self._labels[found.labels]
            found = replace(found, labels=labels).only(np.flatnonzero(labels >= 0))
            self.results.append(_Result(tested["img_id"], self.scorer.row(sample, found)))

    def compute_metrics(self, results: list[_Result]) -> dict[str, float]:
        if self.outfile_prefix is not None:
            for kind in self.kinds:
                path = Path(f"{self.outfile_prefix}.{kind}.json")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps([row for x in results for row in self._rows(x, kind)]))
        if self.format_only:
            return {}
        # As in pycocotools, every labelled image counts, and equal scores go by the images' ids.
        rows = {result.image_id: result.row for result in results}
        keys = sorted(self._samples, key=lambda key: (isinstance(key, str), key))
        self.scorer.rows = []
        for key in keys:
            sample = self._samples[key]
            nothing = Detections(sample.size, (), np.empty((0, 4)), np.empty(0, int), np.empty(0))
            self.scorer.rows.append(rows.get(key) or self.scorer.row(sample, nothing))
        return {f"{k}_{name}": x for k in self.kinds for name, x in self._figures(k).items()}

    @cached_property
    def _samples(self) -> dict[Any, Sample]:
        """The labelled samples, by image id.

        This also creates the scorer, since the Runner supplies the classes only after `__init__`. A
        class that the labels lack has no id, and so is not scored.
        """
        names = self.dataset_meta["classes"]
        known = [name for name in names if self.truth.id_of(name) is not None]
        self.scorer = ObjectScorer(known, self.kinds, self.max_objects)
        self._labels = np.array([known.index(name) if name in known else -1 for name in names])
        files = (Path(image["file_name"]) for image in self.truth.images)
        ids = (image["id"] for image in self.truth.images)
        return dict(zip(ids, self.truth.samples(known, files), strict=True))

    def _rows(self, result: _Result, kind: str) -> Iterator[Record]:
        """Yields an image's detections in COCO's format for results, with the file's own ids."""
        ids: list[Any] = list(map(self.truth.id_of, self.scorer.classes))
        shape = "bbox" if kind == "bbox" else "segmentation"
        for row in result.row.found.rows(ids):
            score = row["score"] if kind == "bbox" else row.get("mask_score", row["score"])
            origin = {"image_id": result.image_id, "category_id": row["category_id"]}
            yield {**origin, "score": score, shape: row[shape]}

    def _figures(self, kind: str) -> dict[str, float]:
        """Returns the figures for boxes or masks, and logs their summary and a table by class."""
        summary = self.scorer.coco_figures(kind)
        figures = {each.key: each.value for each in summary}
        table = [["class", "AP", "AP50", "AP75"]]
        for name, curves in zip(self.scorer.classes, self.scorer.curves(kind), strict=True):
            aps = (curves.mean(), curves[AT_50].mean(), curves[AT_75].mean())
            table.append([printable(name), *("-" if np.isnan(ap) else f"{ap:.3f}" for ap in aps)])
            if not np.isnan(aps[0]):
                figures[f"AP/{name}"] = float(aps[0])
        figures["threshold"], figures["F1"] = self.scorer.best_threshold(kind)
        lines = [f"COCO {kind} figures:", *(each.line for each in summary), AsciiTable(table).table]
        MMLogger.get_current_instance().info("\n".join(lines))
        return figures
