"""Finding objects, as boxes or with a mask each."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.structures import InstanceData

from cmt_dense import shipped
from cmt_dense.data.checks.objects import COCO_MOST_OBJECTS, check_objects
from cmt_dense.data.dataset import Dataset
from cmt_dense.data.discovery import OBJECTS
from cmt_dense.data.labels.objects import CocoFile
from cmt_dense.data.problems import Problem, require_none_fatal
from cmt_dense.data.split import ObjectSplit, Split
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.runs.config_tree import LOADERS, datasets_in, dicts_in, type_name
from cmt_dense.runs.record import Note, RunRecord, Setup
from cmt_dense.structures import USUAL_THRESHOLD, Detections, Patch, Record, Tile
from cmt_dense.tasks import anchors, identities
from cmt_dense.tasks.base import Arrays, Figure, Step, Task
from cmt_dense.tasks.identities import Identities
from cmt_dense.tasks.image_size import Extent
from cmt_dense.tasks.merge_tiles import merge_objects
from cmt_dense.tasks.wiring import Metainfo, only_dataset, size_heads, takes_weights

IOU_TYPES = ("bbox", "segm")  # what our COCO metric can score
_KEPT_METRIC_FIELDS = (
    "metric",
    "outfile_prefix",
    "format_only",
    "collect_device",
    "prefix",
    "max_objects",
)

_FIELDS = ("max_per_img", "max_per_image")
_METRIC = "cmt_dense.CocoMetric"
# For each object kept: a crowd must also get through the stages before the last.
_PROPOSALS, _CANDIDATES = 3, 10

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


def use_coco(cfg: Config, splits: Mapping[str, ObjectSplit], classes: Sequence[str] | None) -> None:
    """`splits` is by phase. Without `classes`, they are those of the first split."""
    for phase, split in splits.items():
        _set_split(cfg, phase, split)
    first = next(iter(splits.values()))
    set_classes(cfg, classes or list(first.parse().category_ids))
    if any(
        isinstance(a.get("segmentation"), dict) and not a["iscrowd"]
        for a in first.parse().annotations
    ):
        for step in dicts_in([*map(cfg.get, LOADERS), cfg.get("custom_hooks")]):
            if step.get("poly2mask") is False:  # mmdet would then ignore each RLE mask
                step["poly2mask"] = True


def set_classes(cfg: Config, classes: Sequence[str]) -> None:
    for dataset in datasets_in([cfg.get(loader) for loader in LOADERS]):
        dataset["metainfo"] = {**(dataset.get("metainfo") or {}), "classes": tuple(classes)}
    size_heads(cfg, len(classes))


def name_classes_for_weights(cfg: Config) -> None:
    """Tells a pretrained light head its classes, so that it keeps what it knows of them."""
    head = cfg.model.get("bbox_head")
    classes = (only_dataset(cfg, "train").get("metainfo") or {}).get("classes")
    if classes and takes_weights(head) and head.get("init_cfg"):
        head["init_cfg"]["classes"] = list(classes)


def _set_split(cfg: Config, phase: str, split: Split) -> None:
    for dataset in datasets_in(cfg.get(f"{phase}_dataloader")):
        if type_name(dataset) != "CocoDataset":
            raise UserError(
                f"--data needs a config that reads COCO files, not {type_name(dataset)}"
            )
        dataset.update(
            type="cmt_dense.CocoDataset",
            data_root=None,
            ann_file=str(split.path),
            data_prefix={"img": str(split.images)},
        )
        _set_subset(dataset, split)
    for metric in dicts_in(cfg.get(f"{phase}_evaluator")):
        if type_name(metric) == "CocoMetric":
            _set_metric(metric, split)


def _set_metric(metric: Any, split: Split) -> None:
    kinds = metric.get("metric", "bbox")
    if set([kinds] if isinstance(kinds, str) else kinds) <= set(IOU_TYPES):
        kept = {field: metric[field] for field in _KEPT_METRIC_FIELDS if field in metric}
        metric.clear()
        metric.update(kept, type="cmt_dense.CocoMetric", images=str(split.images))
    elif split.subset():
        raise UserError(f"the metric {kinds!r} needs a val split in a COCO file of its own")
    metric["ann_file"] = str(split.path)
    _set_subset(metric, split)


def _set_subset(part: Any, split: Split) -> None:
    part.pop("subset", None)
    if subset := split.subset():
        part["subset"] = subset


def set_max_objects(cfg: Config, count: int) -> None:
    testing = cfg.model.get("test_cfg") or {}
    if not _final_stages(cfg):
        raise UserError("--max-objects needs a detector with max_per_img in its test_cfg")
    if count < 10:
        raise UserError("--max-objects must be 10 or more, since COCO's figures include AR@10")
    queries = [part["num_queries"] for part in dicts_in(cfg.model) if "num_queries" in part]
    if count > min(queries, default=count):
        raise UserError(
            f"--max-objects {count}: raise the model's num_queries, {min(queries)}, too"
        )
    for stage in _final_stages(cfg):
        stage.update({field: count for field in _FIELDS if field in stage})
    for proposals in (testing.get("rpn"), (cfg.model.get("train_cfg") or {}).get("rpn_proposal")):
        if proposals and "max_per_img" in proposals:
            proposals["max_per_img"] = max(proposals["max_per_img"], _PROPOSALS * count)
    for stage in dicts_in([testing, cfg.model.get("train_cfg")]):
        if stage.get("nms_pre", -1) > 0:
            stage["nms_pre"] = max(stage["nms_pre"], _CANDIDATES * count)
    for metric in dicts_in([cfg.get("val_evaluator"), cfg.get("test_evaluator")]):
        if metric.get("type") == _METRIC:
            metric["max_objects"] = count


def most_kept(cfg: Config) -> int:
    kept = (stage[field] for stage in _final_stages(cfg) for field in _FIELDS if field in stage)
    return min(kept, default=COCO_MOST_OBJECTS)


def count_whole_images(cfg: Config, coco: CocoFile) -> None:
    """With tiles, the model's limit holds for each, and AP must count what they all find."""
    fullest = max(Counter(each["image_id"] for each in coco.annotations).values(), default=1)
    for metric in dicts_in([cfg.get("val_evaluator"), cfg.get("test_evaluator")]):
        if metric.get("type") == _METRIC:
            metric["max_objects"] = max(most_kept(cfg), 10 ** math.ceil(math.log10(10 * fullest)))


def crowd_warning(cfg: Config, phase: str, cocos: list[CocoFile], tile: Size | None) -> str | None:
    def view(annotation: Record) -> tuple[Any, ...]:
        x, y = annotation["bbox"][:2]
        return annotation["image_id"], tile and (x // tile[0], y // tile[1])

    metrics = dicts_in(cfg.get(f"{phase}_evaluator"))
    counted = min(
        (m.get("max_objects", COCO_MOST_OBJECTS) for m in metrics), default=COCO_MOST_OBJECTS
    )
    limit = min(most_kept(cfg), counted)
    counts = [
        count
        for coco in cocos
        for count in Counter(view(a) for a in coco.annotations if not a["iscrowd"]).values()
        if count > limit
    ]
    if not counts:
        return None
    return (
        f"{len(counts)} {'tile' if tile else 'image'}(s) hold more than {limit} objects, and "
        f"up to {max(counts)}. The model keeps {most_kept(cfg)} in each, and COCO's AP counts "
        f"{counted} a class, so the rest score as missed. "
        f"Pass --max-objects {-(-2 * max(counts) // 100) * 100} to raise both"
    )


def _final_stages(cfg: Config) -> list[dict]:
    testing = cfg.model.get("test_cfg") or {}
    stages = (stage for stage in dicts_in(testing) if stage is not testing.get("rpn"))
    return [stage for stage in stages if stage.keys() & _FIELDS]


class Detecting(Task[Detections, ObjectSplit]):
    name, noun, scope, labels = "detection", "detector", "mmdet", OBJECTS
    dataset, pickler = "cmt_dense.CocoDataset", "mmdet.DumpDetResults"
    metric, recipe = "cmt_dense.CocoMetric", "light_det_cmt_n_small"
    pretrained_recipe = "light_det_cmt_micro"
    kinds: tuple[str, ...] = ("bbox",)
    headlines = (_MASK_FIGURES, _BOX_FIGURES)
    prediction, outputs, unit = Detections, _OBJECTS, "objects"
    default_threshold = USUAL_THRESHOLD

    def claims(self, cfg: Config, model: Any) -> bool:
        return True

    def use_data(self, cfg: Config, dataset: Dataset[ObjectSplit], trained_on: Metainfo) -> None:
        use_coco(cfg, dataset.by_phase(), trained_on.get("classes"))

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
            count_whole_images(cfg, parsed[-1])
        if crowd := crowd_warning(cfg, phases[-1], parsed, setup.record.tile):
            setup.notes.append(Note(crowd))
        return problems

    def extent(self, dataset: Dataset[ObjectSplit]) -> Extent:
        split = dataset.splits["train"]
        coco = split.read()
        extent = Extent.of(split.files(labelled=True), len(dataset.splits["val"].parse().images))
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
        set_max_objects(cfg, count)

    def flip_tta(self, cfg: Config, steps: list[Step], pack: Step) -> tuple[Step, list[Step]]:
        if "tta_model" not in cfg and any("mask_head" in part for part in dicts_in(cfg.model)):
            raise UserError("--tta: mmdet cannot merge masks across augmentations")
        nms = {"type": "nms", "iou_threshold": 0.5}
        merge = {"nms": nms, "max_per_img": most_kept(cfg)}
        keys = (*pack.get("meta_keys", ()), "flip", "flip_direction")
        return {"type": "DetTTAModel", "tta_cfg": merge}, [{**pack, "meta_keys": keys}]

    def evaluator(self, max_objects: int | None) -> dict[str, Any]:
        counted = {"max_objects": max_objects} if max_objects else {}
        return {"type": self.metric, "metric": list(self.kinds), **counted}

    def show_with(self, runner: Any, hook: Any, folder: Path | None) -> None:
        hook.draw = True
        hook.test_out_dir = folder and str(folder.resolve())

    def read(
        self, sample: Any, size: Size, classes: Sequence[str], model: Any, is_tile: bool
    ) -> Detections:
        found = Detections.of(sample.pred_instances, tuple(sample.ori_shape[::-1]), classes)
        return found if found.size == size else found.resized(size)

    def join_tiles(self, views: Iterable[tuple[Tile, Detections]], size: Size) -> Detections:
        return merge_objects(list(views), size)

    def labelled_sample(self, record: dict[str, Any], size: Size) -> Any:
        from mmdet.structures import DetDataSample

        facts = {"img_id": record["img_id"], "img_path": record["img_path"]}
        sample = DetDataSample(metainfo={**facts, "ori_shape": size[::-1]})
        truth = [each for each in record["instances"] if not each["ignore_flag"]]
        sample.gt_instances = InstanceData(
            bboxes=torch.tensor([each["bbox"] for each in truth]).reshape(-1, 4),
            labels=torch.tensor([each["bbox_label"] for each in truth], dtype=torch.long),
        )
        return sample

    def fill(self, sample: Any, found: Detections) -> None:
        fields = {"bboxes": found.boxes, "labels": found.labels, "scores": found.scores}
        if found.mask_scores is not None:
            fields["mask_scores"] = found.mask_scores
        sample.pred_instances = InstanceData(**{k: torch.as_tensor(v) for k, v in fields.items()})
        if found.patches is not None:
            sample.pred_instances.masks = [patch.to_coco(found.size) for patch in found.patches]

    def classes_to_label(self, classes: Sequence[str], form: str) -> list[str]:
        if form == "masks" and "segm" not in self.kinds:
            raise UserError("--format masks: this model finds boxes, and no masks")
        return list(classes)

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


class SegmentingInstances(Detecting):
    name, recipe, kinds = "instance", "light_ins_cmt_n_small", ("bbox", "segm")
    pretrained_recipe = "light_ins_cmt_micro"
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
        if (pixels := width * height * most_kept(cfg)) > _MOST_MASK_PIXELS:
            shrink = math.sqrt(_MOST_MASK_PIXELS / 8 / pixels)
            rows, columns = max(1, round(height * shrink)), max(1, round(width * shrink))
            x, y = sample.scale_factor
            factor = (x * width / columns, y * height / rows)
            sample.set_metainfo({"ori_shape": (rows, columns), "scale_factor": factor})


def _reads_masks(cfg: Config, phase: str) -> bool:
    return any(step.get("with_mask") for step in dicts_in(cfg.get(f"{phase}_dataloader")))
