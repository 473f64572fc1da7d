"""Finding objects, as boxes or with a mask each."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.structures import InstanceData
from PIL import Image
from torch import Tensor

from cmt_dense import shipped
from cmt_dense.data.checks.objects import check_objects
from cmt_dense.data.datasets.load_image import rule_of
from cmt_dense.data.media.header import Size
from cmt_dense.data.patch import Patch
from cmt_dense.data.predictions import Detections, Tile
from cmt_dense.data.problems import Problem, require_none_fatal
from cmt_dense.data.splits.finding import OBJECTS
from cmt_dense.data.splits.split import ObjectSplit
from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import datasets_in, dicts_in
from cmt_dense.runs.record import Note, RunRecord, Setup
from cmt_dense.tasks.base import Arrays, Evidence, Figure, Step, Task
from cmt_dense.tasks.identities import Identities
from cmt_dense.tasks.image_size import Extent
from cmt_dense.tasks.objects import anchors, identities, max_objects
from cmt_dense.tasks.objects.judge import ObjectJudge
from cmt_dense.tasks.objects.metric import CocoMetric
from cmt_dense.tasks.objects.report import ObjectEvidence, compare_objects
from cmt_dense.tasks.objects.seams import merge_objects
from cmt_dense.tasks.objects.wiring import name_classes_for_weights, set_classes, use_coco
from cmt_dense.tasks.wiring import DataRequest, Metainfo

_MOST_MASK_PIXELS = 2**31  # mmdet enlarges every object's mask to the image's size
_SMALL_OBJECTS, _AMPLE_SIDE = 10, 24  # the smallest tenth should be this many pixels across
_LARGE_OBJECTS = 90  # the percentile that a training crop should show whole
_SEEN_COCO = Note(
    "The shipped weights were trained on half of COCO's val2017, so these figures are too good",
    is_caveat=True,
)
_OBJECTS = {name: {0: "objects"} for name in ("boxes", "scores", "labels")}
_BOX_FIGURES = (
    Figure("coco/bbox_mAP", "box mAP", "COCO box mAP", 3),
    Figure("coco/bbox_mAP_50", "box AP50", "AP50", 3),
    Figure("coco/bbox_mAP_75", "box AP75", digits=3),
)
_MASK_FIGURES = (
    Figure("coco/segm_mAP", "mask mAP", "COCO mask mAP", 3),
    Figure("coco/segm_mAP_50", "mask AP50", "AP50", 3),
)


class Detecting(Task[Detections, ObjectSplit]):
    name, noun, scope, labels = "detection", "detector", "mmdet", OBJECTS
    dataset, pickler = "cmt_dense.CocoDataset", "mmdet.DumpDetResults"
    metric, recipe = "cmt_dense.CocoMetric", "light_det_cmt_n_small"
    pretrained_recipe = "light_det_cmt_micro"
    plain_recipe = "retinanet_cmt_ti_small"
    kinds: tuple[str, ...] = ("bbox",)
    headlines = (_MASK_FIGURES, _BOX_FIGURES)
    tally_file = "counts.csv"
    prediction, outputs, unit = Detections, _OBJECTS, "objects"
    has_threshold, judge = True, ObjectJudge(with_masks=False)

    def claims(self, cfg: Config, model: Any) -> bool:
        return True

    def use_data(self, cfg: Config, request: DataRequest) -> None:
        use_coco(cfg, request.choose(OBJECTS), request.trained_on.get("classes"))

    def without_data(self, cfg: Config, phases: Sequence[str], trained_on: Metainfo) -> None:
        types = {dataset["type"] for dataset in datasets_in(cfg.get("test_dataloader"))}
        if trained_on.get("classes") and self.dataset in types:
            set_classes(cfg, trained_on["classes"])

    def _split_read_by(self, dataset: Any) -> ObjectSplit | None:
        if dataset.get("backend_args"):
            return None
        paths = (dataset["ann_file"], dataset.get("data_prefix", {}).get("img", ""))
        annotations, images = (str(Path(dataset.get("data_root") or "", path)) for path in paths)
        return ObjectSplit.from_config(annotations, images, dataset.get("subset"))

    def check(self, setup: Setup, splits: Mapping[str, ObjectSplit], images: bool) -> list[Problem]:
        cfg, phases, problems = setup.cfg, list(splits), check_objects(splits, images)
        require_none_fatal(problems)
        if _reads_masks(cfg, phases[0]):
            for split in splits.values():
                split.read(masks=True)
        only_writes = all(each.get("format_only") for each in dicts_in(cfg.get("test_evaluator")))
        if "test" in splits and not splits["test"].parse().annotations and not only_writes:
            raise UserError(
                f"{splits['test'].path}: has no objects, so there is nothing to score. To write "
                "results alone, pass --cfg-options test_evaluator.format_only=True "
                "test_evaluator.outfile_prefix=PATH"
            )
        parsed = [split.parse() for split in splits.values()]
        if setup.record.tile:
            max_objects.count_whole_images(cfg, parsed[-1])
        if crowd := max_objects.crowd_warning(cfg, phases[-1], parsed, setup.record.tile):
            setup.notes.append(Note(crowd))
        return problems

    def extent(self, split: ObjectSplit) -> Extent:
        coco, extent = split.read(), Extent.of(split.files(labelled=True))
        sides = {image["id"]: max(image["width"], image["height"]) for image in coco.images}
        shares = [math.prod(a["bbox"][2:]) ** 0.5 / sides[a["image_id"]] for a in coco.annotations]
        small = float(np.percentile(shares, _SMALL_OBJECTS)) if shares else 1
        spans = [max(a["bbox"][2:]) / sides[a["image_id"]] for a in coco.annotations]
        large = float(np.percentile(spans, _LARGE_OBJECTS)) if spans else 1
        return extent._replace(needed_side=_AMPLE_SIDE / small, large_share=large)

    def fit_to_data(self, setup: Setup, is_resumed: bool) -> None:
        if (split := self.split_of(setup.cfg, "train")) is None:
            return
        name_classes_for_weights(setup.cfg)
        is_coco = "val2017" in str(self.split_of(setup.cfg, "val"))
        if is_coco and any(
            x.get("checkpoint") == shipped.WEIGHTS for x in dicts_in(setup.cfg.model)
        ):
            setup.notes.append(_SEEN_COCO)
        sizes = anchors.object_sizes(setup.cfg, split.read(), setup.record.tile)
        should_fit = setup.cfg.get("fit_anchors") and not is_resumed
        if should_fit and (text := anchors.fit_anchors(setup, sizes)):
            setup.notes.append(Note(text, logging.INFO))
        setup.notes += map(Note, anchors.size_warnings(setup.cfg, sizes))

    def restore(self, setup: Setup, record: RunRecord) -> None:
        anchors.use_anchors(setup, record.fitted_anchors)

    def record_facts(self, setup: Setup, dataset: Any) -> None:
        super().record_facts(setup, dataset)
        classes = dataset.metainfo.get("classes") or ()
        # Results are scored against val, where its ids differ from train's.
        splits = filter(None, (self.split_of(setup.cfg, phase) for phase in ("val", "train")))
        ids: Iterator[list[Any]] = (list(map(split.parse().id_of, classes)) for split in splits)
        setup.record.category_ids = next((each for each in ids if None not in each), None)

    def set_max_objects(self, cfg: Config, count: int) -> None:
        max_objects.set_max_objects(cfg, count)

    def mirroring(self, cfg: Config, steps: list[Step], pack: Step) -> tuple[Step, list[Step]]:
        if "tta_model" not in cfg and any("mask_head" in part for part in dicts_in(cfg.model)):
            raise UserError("--tta: mmdet cannot merge masks across augmentations")
        nms = {"type": "nms", "iou_threshold": 0.5}
        merge = {"nms": nms, "max_per_img": max_objects.most_kept(cfg)}
        keys = (*pack.get("meta_keys", ()), "flip", "flip_direction")
        return {"type": "DetTTAModel", "tta_cfg": merge}, [{**pack, "meta_keys": keys}]

    def evaluator(self, max_objects: int | None) -> dict[str, Any]:
        counted = {"max_objects": max_objects} if max_objects else {}
        return {"type": self.metric, "metric": list(self.kinds), **counted}

    def evidence(self, runner: Any, threshold: float | None) -> Evidence | None:
        ours = (each for each in runner.test_evaluator.metrics if isinstance(each, CocoMetric))
        rule = rule_of(runner.test_dataloader.dataset)
        return next((ObjectEvidence(metric, threshold, rule) for metric in ours), None)

    def show_with(self, cfg: Config, hook: Any, show_dir: str | None) -> None:
        hook.update(draw=True, test_out_dir=show_dir)

    def compare(
        self, sample: Any, image: np.ndarray, classes: Sequence[str], side: int, threshold: float
    ) -> Image.Image:
        size = (image.shape[1], image.shape[0])
        found = replace(Detections.of(sample.pred_instances, size, classes), threshold=threshold)
        truth = Detections.of(sample.get("gt_instances"), size, classes)
        return compare_objects(image, truth, found, side)

    def read(
        self, sample: Any, size: Size, classes: Sequence[str], model: Any, is_tile: bool
    ) -> Detections:
        found = Detections.of(sample.pred_instances, tuple(sample.ori_shape[::-1]), classes)
        return found if found.size == size else found.resized(size)

    def join_tiles(self, views: Iterable[tuple[Tile, Detections]], size: Size) -> Detections:
        return merge_objects(list(views), size)

    def tiled_sample(self, record: dict[str, Any], found: Detections) -> Any:
        from mmdet.structures import DetDataSample

        facts = {"img_id": record["img_id"], "img_path": record["img_path"]}
        sample = DetDataSample(metainfo={**facts, "ori_shape": found.size[::-1]})
        fields = {"bboxes": found.boxes, "labels": found.labels, "scores": found.scores}
        fields |= {} if found.mask_scores is None else {"mask_scores": found.mask_scores}
        sample.pred_instances = InstanceData(**{k: torch.as_tensor(v) for k, v in fields.items()})
        if found.patches is not None:
            sample.pred_instances.masks = [patch.to_coco(found.size) for patch in found.patches]
        truth = [each for each in record["instances"] if not each["ignore_flag"]]
        sample.gt_instances = InstanceData(
            bboxes=torch.tensor([each["bbox"] for each in truth]).reshape(-1, 4),
            labels=torch.tensor([each["bbox_label"] for each in truth], dtype=torch.long),
        )
        return sample

    def identify(
        self, setup: Setup, classes: Sequence[str], files: Sequence[Path], data: Path | None
    ) -> Identities:
        own = filter(None, (self.split_of(setup.cfg, phase) for phase in ("test", "train")))
        return identities.identify(setup.record, list(own), classes, files, data)

    def read_exported(self, found: Arrays, size: Size, classes: Sequence[str]) -> Detections:
        boxes, scores = (found[name].astype(float) for name in ("boxes", "scores"))
        patches = list(map(Patch.of, found["masks"])) if "masks" in found else None
        return Detections(size, classes, boxes, found["labels"], scores, patches)

    def agreement(self, found: Arrays, sample: Any) -> tuple[int, int]:
        expected, agreed = sample.pred_instances.numpy(), 0
        for row in range(len(expected)):
            twins = np.flatnonzero(
                (found["labels"] == expected.labels[row])
                & (abs(found["scores"] - expected.scores[row]) < 1e-3)
                & (abs(found["boxes"] - expected.bboxes[row]) < 0.5).all(axis=1)
            )
            if len(twins) and "masks" in found:
                mask = expected.masks[row]
                agreed += (found["masks"][twins[0]] != mask).sum() <= 2 + 0.02 * mask.sum()
            else:
                agreed += len(twins) > 0
        return agreed, max(len(expected), len(found["labels"]))

    def fill(self, sample: Any, found: Mapping[str, Tensor]) -> None:
        fields = {"bboxes" if name == "boxes" else name: found[name] for name in found}
        sample.pred_instances = InstanceData(**fields)


class SegmentingInstances(Detecting):
    name, recipe, kinds = "instance", "light_ins_cmt_n_small", ("bbox", "segm")
    pretrained_recipe = "light_ins_cmt_micro"
    plain_recipe, judge = "mask_rcnn_cmt_ti_small", ObjectJudge(with_masks=True)
    outputs = _OBJECTS | {"masks": {0: "objects", 1: "height", 2: "width"}}

    def claims(self, cfg: Config, model: Any) -> bool:
        marks = ("mask_head", "panoptic_head", "loss_mask")
        heads = (part.get(mark) for part in dicts_in(model) for mark in marks)
        return any(heads) or _reads_masks(cfg, "train")

    def suits(self, splits: Mapping[str, ObjectSplit]) -> bool:
        return next(iter(splits.values())).parse().is_mostly_masks()

    def limit_memory(self, cfg: Config, classes: int, packed: dict[str, Any]) -> None:
        sample = packed["data_samples"]
        height, width = sample.ori_shape
        if (pixels := width * height * max_objects.most_kept(cfg)) > _MOST_MASK_PIXELS:
            shrink = math.sqrt(_MOST_MASK_PIXELS / 8 / pixels)
            rows, columns = max(1, round(height * shrink)), max(1, round(width * shrink))
            x, y = sample.scale_factor
            factor = (x * width / columns, y * height / rows)
            sample.set_metainfo({"ori_shape": (rows, columns), "scale_factor": factor})


def _reads_masks(cfg: Config, phase: str) -> bool:
    return any(step.get("with_mask") for step in dicts_in(cfg.get(f"{phase}_dataloader")))
