"""COCO's twelve figures, exactly as pycocotools gives them, and AP per class."""

import io
import json
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmdet.structures.mask import encode_mask_results
from mmengine.evaluator import BaseMetric
from mmengine.logging import MMLogger
from pycocotools.coco import COCO
from terminaltables import AsciiTable
from torch import Tensor

from cmt_dense.data.labels.objects import Record
from cmt_dense.data.problems import printable
from cmt_dense.data.split import ObjectSplit
from cmt_dense.errors import UserError
from cmt_dense.evaluation.matching import Matches, SparseEvaluation

KINDS = ("bbox", "segm")
# In the order of COCOeval.stats.
_FIGURES = (
    *("mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l"),
    *("AR@1", "AR@10", "AR@100", "AR_s@100", "AR_m@100", "AR_l@100"),
)


class Findings(NamedTuple):
    """What the report needs of an evaluation. The dicts of classes go by category id."""

    names: dict[int, str]
    precision: dict[int, np.ndarray]  # [IoU threshold, recall]
    matches: Matches
    rows: list[Record]
    files: dict[Any, str]  # by image id


class CocoMetric(BaseMetric):
    """Reports `coco/bbox_mAP` and its kin, and `coco/bbox_AP/<class>`; likewise for `segm`.

    `coco/bbox_threshold` is the least score that gives the best F1 at an IoU of 0.5, `bbox_F1`.

    mmdet's own metric counts recall at 100, 300 and 1000 detections, lets mask AP per class
    overwrite box AP, and returns nothing where there are no detections.

    Args:
        metric: "bbox", "segm" or a list of them.
        outfile_prefix: Also writes COCO results to `<prefix>.bbox.json` and `<prefix>.segm.json`.
        format_only: Writes those files and computes nothing, for a split without labels.
        max_objects: The most detections of a class that count in an image. The keys that end in
            `@100` then end in this number.
        subset: As for `CocoDataset`.
        images: The folder of the images, for labels that do not give their sizes.
    """

    default_prefix = "coco"
    findings: dict[str, Findings] | None = None  # by kind; kept only once this is set to a dict

    def __init__(
        self,
        ann_file: str,
        metric: str | Sequence[str] = "bbox",
        outfile_prefix: str | None = None,
        format_only: bool = False,
        collect_device: str = "cpu",
        prefix: str | None = None,
        max_objects: int = 100,
        subset: Mapping[str, Any] | None = None,
        images: str = "",
    ) -> None:
        super().__init__(collect_device=collect_device, prefix=prefix)
        self.kinds = [metric] if isinstance(metric, str) else list(metric)
        if not set(self.kinds) <= set(KINDS):
            raise UserError(f"CocoMetric: metric must be among {KINDS}, not {metric!r}")
        if format_only and outfile_prefix is None:
            raise UserError("CocoMetric: format_only needs an outfile_prefix to write to")
        self.outfile_prefix = outfile_prefix
        self.format_only = format_only
        self.max_objects = max_objects
        self.truth = ObjectSplit.from_config(ann_file, images, subset).read("segm" in self.kinds)

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            found = sample["pred_instances"]
            result = {name: found[name].cpu() for name in ("bboxes", "scores", "labels")}
            result["mask_scores"] = found.get("mask_scores", found["scores"]).cpu()
            if "segm" in self.kinds:
                masks = found["masks"]
                is_encoded = not isinstance(masks, Tensor)
                result["masks"] = masks if is_encoded else encode_mask_results(masks.cpu().numpy())
            result.update(image_id=sample["img_id"], file=sample.get("img_path"))
            self.results.append(result)

    def compute_metrics(self, results: list[Record]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for kind in self.kinds:
            detections = [row for result in results for row in self._rows(result, kind)]
            if self.outfile_prefix is not None:
                path = Path(f"{self.outfile_prefix}.{kind}.json")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(detections))
            if not self.format_only:
                metrics |= self._score(detections, kind, results)
        return metrics

    def _rows(self, result: Record, kind: str) -> list[Record]:
        """One image's detections in COCO's results format, under the file's own category ids."""
        ids = [self.truth.id_of(name) for name in self.dataset_meta["classes"]]
        scores = result["scores" if kind == "bbox" else "mask_scores"].tolist()
        rows = []
        for index, label in enumerate(result["labels"].tolist()):
            if ids[label] is None:
                continue
            row = {
                "image_id": result["image_id"],
                "category_id": ids[label],
                "score": scores[index],
            }
            if kind == "bbox":
                left, top, right, bottom = result["bboxes"][index].tolist()
                row["bbox"] = [left, top, right - left, bottom - top]
            else:
                size, counts = (result["masks"][index][key] for key in ("size", "counts"))
                text = counts.decode() if isinstance(counts, bytes) else counts
                row["segmentation"] = {"size": size, "counts": text}
            rows.append(row)
        return rows

    def _score(
        self, detections: list[Record], kind: str, results: list[Record]
    ) -> dict[str, float]:
        ids = {name: self.truth.id_of(name) for name in self.dataset_meta["classes"]}
        names = {number: name for name, number in ids.items() if number is not None}
        with redirect_stdout(io.StringIO()):
            truth = self._index(self.truth.annotations)
            found = truth.loadRes(detections) if detections else self._index([])
            evaluation = SparseEvaluation(truth, found, kind)
            evaluation.params.catIds = list(names)
            evaluation.params.maxDets = [1, 10, self.max_objects]
            evaluation.evaluate()
            evaluation.accumulate()
        # The summary looks its last column up as "100", and gives -1 if that is missing.
        evaluation.params.maxDets = [1, 10, 100]
        with redirect_stdout(io.StringIO()) as printed:
            evaluation.summarize()
        summary = printed.getvalue().replace("maxDets=100", f"maxDets={self.max_objects:3}")

        keys = (key.replace("@100", f"@{self.max_objects}") for key in _FIGURES)
        figures = dict(zip(keys, evaluation.stats.tolist(), strict=True))
        table = [["class", "AP", "AP50", "AP75"]]
        # [IoU threshold, recall, class], over all areas and all detections; -1 without objects.
        precision = evaluation.eval["precision"][..., 0, -1]
        for column, number in enumerate(evaluation.params.catIds):
            by_threshold = precision[:, :, column].mean(axis=1)
            row = (by_threshold.mean(), by_threshold[0], by_threshold[5])
            table.append(
                [printable(names[number]), *(f"{ap:.3f}" if ap >= 0 else "-" for ap in row)]
            )
            if row[0] >= 0:
                figures[f"AP/{names[number]}"] = float(row[0])
        matches = Matches.of(evaluation)
        figures["threshold"], figures["F1"] = matches.best_threshold()
        if self.findings is not None:
            curves = dict(zip(evaluation.params.catIds, precision.transpose(2, 0, 1), strict=True))
            files = {result["image_id"]: result["file"] for result in results}
            self.findings[kind] = Findings(names, curves, matches, detections, files)
        MMLogger.get_current_instance().info(
            f"COCO {kind} figures:\n{summary}{AsciiTable(table).table}"
        )
        return {f"{kind}_{name}": value for name, value in figures.items()}

    def _index(self, annotations: list[Record]) -> COCO:
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": self.truth.images,
            "categories": [{"id": n, "name": name} for name, n in self.truth.category_ids.items()],
            "annotations": [dict(annotation) for annotation in annotations],  # COCOeval edits them
        }
        coco.createIndex()
        return coco
