"""Points a detector's config at its splits, and fits it to their objects."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from cmt_dense import shipped
from cmt_dense.data.checks.objects import check_objects
from cmt_dense.data.dataset import Dataset
from cmt_dense.data.discovery import OBJECTS
from cmt_dense.data.labels.objects import CocoFile
from cmt_dense.data.problems import Problem, require_none_fatal
from cmt_dense.data.split import ObjectSplit, Split
from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.runs.config_tree import LOADERS, datasets_in, dicts_in, listed, type_name
from cmt_dense.runs.record import Note, Setup
from cmt_dense.structures import Identities, Record, Sample
from cmt_dense.tasks import anchors
from cmt_dense.tasks.data.base import Extent, TaskData, is_benchmark
from cmt_dense.tasks.data.identities import identify
from cmt_dense.tasks.image_size import resize_step
from cmt_dense.tasks.object_limits import (
    COCO_METRIC,
    add_queries,
    has_limit,
    keep_up_to,
    lift_filters,
    loosen_nms,
    most_kept,
    nms_iou_for,
    room_for,
)
from cmt_dense.tasks.objects import reads_masks
from cmt_dense.tasks.stock_detectors import fit_to_objects
from cmt_dense.tasks.wiring import Metainfo, only_dataset, size_heads, takes_weights

_SMALL_OBJECTS = 10  # the percentile of the objects that should be `_AMPLE_SIDE` pixels across
_AMPLE_SIDE = 24
_LEAST_SIDE = 3  # a thinner box mostly lies between the points of the finest map
_THIN = 2
_FEWEST_OF_CLASS = 5
_FULL = 2 / 3  # of the limit, since false objects take some of the room
IOU_TYPES = ("bbox", "segm")  # what our COCO metric can score
_KEPT_METRIC_FIELDS = (
    "metric",
    "outfile_prefix",
    "format_only",
    "collect_device",
    "prefix",
    "max_objects",
)
_KEPT_DATASET_FIELDS = ("pipeline", "filter_cfg", "indices", "test_mode")
# Each of these reads its own benchmark's files.
_OTHER_BENCHMARKS = (
    *("CityScapesMetric", "CocoPanopticMetric", "CrowdHumanMetric", "LVISMetric"),
    *("OpenImagesMetric", "VOCMetric"),
)
_TEST_DEV_LIST = Path("annotations", "image_info_test-dev2017.json")
_LARGE_OBJECTS = 90  # the percentile that a training crop should show whole
_SEEN_COCO = Note(
    "The shipped weights were trained on half of COCO's val2017, so these figures are too good",
    is_caveat=True,
)


class ObjectData(TaskData[ObjectSplit]):
    labels = OBJECTS

    def use_data(self, cfg: Config, dataset: Dataset[ObjectSplit], trained_on: Metainfo) -> None:
        use_coco(cfg, dataset.by_phase(), trained_on.get("classes"))

    def without_data(self, cfg: Config, phases: Sequence[str], trained_on: Metainfo) -> None:
        types = {dataset["type"] for dataset in datasets_in(cfg.get("test_dataloader"))}
        if trained_on.get("classes") and self.task.dataset in types:
            set_classes(cfg, trained_on["classes"])

    def use_test_dev(self, cfg: Config, folders: Sequence[Path], trained_on: Metainfo) -> None:
        root = next((each for each in folders if (each / _TEST_DEV_LIST).is_file()), None)
        if root is None:
            raise UserError(
                f"--split test-dev: needs {Path(*folders[:1], _TEST_DEV_LIST)}, from COCO's "
                "image_info_test2017.zip. Pass --data DIR if it is in another folder"
            )
        images = next(filter(Path.is_dir, [root / "images" / "test2017"]), root / "test2017")
        split = ObjectSplit.from_config(str(root / _TEST_DEV_LIST), str(images), None)
        use_coco(cfg, {"test": split}, trained_on.get("classes"))

    def results_to_write(self, cfg: Config) -> list[str]:
        split = self.split_of(cfg, "test")
        metric = cfg.test_evaluator
        if split is None or split.parse().annotations or not isinstance(metric, Mapping):
            return []
        return listed(metric.get("metric", "bbox")) if metric.get("type") == COCO_METRIC else []

    def _split_read_by(self, dataset: Any) -> ObjectSplit | None:
        if dataset.get("backend_args"):
            return None
        paths = (dataset["ann_file"], dataset.get("data_prefix", {}).get("img", ""))
        annotations, images = (str(Path(dataset.get("data_root") or "", path)) for path in paths)
        return ObjectSplit.from_config(annotations, images, dataset.get("subset"))

    def check(self, setup: Setup, splits: Mapping[str, ObjectSplit], images: bool) -> list[Problem]:
        cfg = setup.cfg
        phases = list(splits)
        problems = check_objects(splits, images)
        require_none_fatal(problems)
        if reads_masks(cfg, phases[0]):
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
        _make_room(setup, parsed, is_training="train" in splits)
        return problems

    def extent(self, dataset: Dataset[ObjectSplit]) -> Extent:
        split = dataset.splits["train"]
        coco = split.read()
        extent = Extent.of(split.files(), len(dataset.splits["val"].parse().images))
        sides = {image["id"]: max(image["width"], image["height"]) for image in coco.images}
        spans = [max(a["bbox"][2:]) / sides[a["image_id"]] for a in coco.annotations]
        large = float(np.percentile(spans, _LARGE_OBJECTS)) if spans else 1

        def small_share(length_of: Callable[[Sequence[float]], float]) -> float:
            """Returns the share of an image's side that the small objects, or classes, span."""
            by_class = defaultdict(list)
            for each in (each for each in coco.annotations if not each["iscrowd"]):
                share = length_of(each["bbox"][2:]) / sides[each["image_id"]]
                by_class[each["category_id"]].append(share)
            every = [share for shares in by_class.values() for share in shares] or [1]
            # A rare class counts as much towards AP as any other.
            usual = (np.median(x) for x in by_class.values() if len(x) >= _FEWEST_OF_CLASS)
            return float(min([np.percentile(every, _SMALL_OBJECTS), *usual]))

        least = _LEAST_SIDE / small_share(min)
        needed = max(_AMPLE_SIDE / small_share(lambda size: math.prod(size) ** 0.5), 2 * least)
        return extent._replace(needed_side=needed, least_side=least, large_share=large)

    def training_samples(self, cfg: Config) -> tuple[Sequence[str], list[Sample]]:
        split = self.split_of(cfg, "train")
        assert split is not None
        classes = list(split.parse().category_ids)
        return classes, split.parse().samples(classes, split.files())

    def lift_filters(self, cfg: Config) -> None:
        split = self.split_of(cfg, "train")
        assert split is not None
        lift_filters(cfg, has_thin=bool((_object_sizes(cfg, split.parse()) < _THIN).any()))

    def fit_to_data(self, setup: Setup, is_resumed: bool) -> None:
        if (split := self.split_of(setup.cfg, "train")) is None:
            return
        name_classes_for_weights(setup.cfg)
        is_coco = "val2017" in str(self.split_of(setup.cfg, "val"))
        if is_coco and any(
            x.get("checkpoint") == shipped.WEIGHTS for x in dicts_in(setup.cfg.model)
        ):
            setup.notes.append(_SEEN_COCO)
        sizes = _object_sizes(setup.cfg, split.read(), setup.record.tile)
        is_free = not (is_resumed or is_benchmark(setup.cfg))
        should_fit = setup.cfg.get("fit_anchors", is_free) and not is_resumed
        if should_fit and (text := anchors.fit_anchors(setup, sizes)):
            setup.notes.append(Note(text, logging.INFO))
        if is_free and setup.cfg.get("fit_nms", True):
            iou = nms_iou_for(split.read().annotations)
            if loosen_nms(setup.cfg, iou):
                setup.record.nms_iou = iou
                text = f"Many objects of one class overlap, so NMS allows an IoU of {iou:g}"
                setup.notes.append(Note(text, logging.INFO, is_shown=True))
        setup.notes += map(Note, anchors.size_warnings(setup.cfg, sizes))

    def record_facts(self, setup: Setup, dataset: Any) -> None:
        super().record_facts(setup, dataset)
        classes = dataset.metainfo.get("classes") or ()
        # Results are scored against val, where its ids differ from train's.
        splits = filter(None, (self.split_of(setup.cfg, phase) for phase in ("val", "train")))
        ids: Iterator[list[Any]] = (list(map(split.parse().id_of, classes)) for split in splits)
        setup.record.category_ids = next((each for each in ids if None not in each), None)

    def identify(
        self, setup: Setup, classes: Sequence[str], files: Sequence[Path], data: Path | None
    ) -> Identities:
        own = filter(None, (self.split_of(setup.cfg, phase) for phase in ("test", "train")))
        return identify(setup.record, list(own), classes, files, data)


class InstanceMaskData(ObjectData):
    def suits(self, splits: Mapping[str, ObjectSplit]) -> bool:
        return next(iter(splits.values())).parse().is_mostly_masks()


def use_coco(cfg: Config, splits: Mapping[str, ObjectSplit], classes: Sequence[str] | None) -> None:
    """Points each phase at its split. Without `classes`, the first split's classes are used."""
    first = next(iter(splits.values()))
    classes = classes or list(first.parse().category_ids)
    fit_to_objects(cfg, len(classes), is_training="train" in splits)
    for phase, split in splits.items():
        _set_split(cfg, phase, split)
    set_classes(cfg, classes)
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
            _keep_only(dataset, _KEPT_DATASET_FIELDS)
        dataset.update(
            type="cmt_dense.CocoDataset",
            data_root=None,
            ann_file=str(split.path),
            data_prefix={"img": str(split.images)},
        )
        _set_subset(dataset, split)
    key = f"{phase}_evaluator"
    metrics = list(dicts_in(cfg.get(key)))
    if any(type_name(metric) in _OTHER_BENCHMARKS for metric in metrics):
        kinds = list(IOU_TYPES) if reads_masks(cfg, "train") else "bbox"
        cfg[key] = {"type": "CocoMetric", "metric": kinds}
    for metric in dicts_in(cfg.get(key)):
        if type_name(metric) == "CocoMetric":
            _set_metric(metric, split)


def _keep_only(part: Any, fields: Sequence[str]) -> None:
    for field in part.keys() - {*fields}:
        del part[field]


def _set_metric(metric: Any, split: Split) -> None:
    kinds = metric.get("metric", "bbox")
    if set([kinds] if isinstance(kinds, str) else kinds) <= set(IOU_TYPES):
        _keep_only(metric, _KEPT_METRIC_FIELDS)
        metric.update(type="cmt_dense.CocoMetric", images=str(split.images))
    elif split.subset():
        raise UserError(f"the metric {kinds!r} needs a val split in a COCO file of its own")
    metric["ann_file"] = str(split.path)
    _set_subset(metric, split)


def _set_subset(part: Any, split: Split) -> None:
    part.pop("subset", None)
    if subset := split.subset():
        part["subset"] = subset


def count_whole_images(cfg: Config, coco: CocoFile) -> None:
    """Raises the metric's object limit to cover a whole image, since the model's is per tile."""
    fullest = max(1, coco.fullest(itemgetter("image_id")))
    for metric in dicts_in([cfg.get("val_evaluator"), cfg.get("test_evaluator")]):
        if metric.get("type") == COCO_METRIC:
            metric["max_objects"] = max(most_kept(cfg), 10 ** math.ceil(math.log10(10 * fullest)))


def _make_room(setup: Setup, cocos: Sequence[CocoFile], is_training: bool) -> None:
    """Raises the model's limit to suit the fullest image or tile, unless the user has set it."""
    cfg = setup.cfg
    tile = setup.record.tile

    def view(annotation: Record) -> tuple[Any, ...]:
        x, y = annotation["bbox"][:2]
        return annotation["image_id"], tile and (x // tile[0], y // tile[1])

    fullest = max(coco.fullest(view) for coco in cocos)
    is_tight = fullest > most_kept(cfg) * (1 if is_benchmark(cfg) else _FULL)
    if has_limit(cfg) and is_tight and not setup.record.max_objects:
        if is_training and not (cfg.get("load_from") or setup.record.run_size):
            add_queries(cfg, room_for(fullest))
        keep_up_to(cfg, room_for(fullest))
    if has_limit(cfg) and fullest > most_kept(cfg):
        text = (
            f"One {'tile' if tile else 'image'} holds {fullest} objects, and the model is set to "
            f"keep {most_kept(cfg)}, so the rest score as missed"
        )
        setup.notes.append(Note(text))


def _object_sizes(cfg: Config, coco: CocoFile, tile: Size | None = None) -> np.ndarray:
    """Returns the objects' sizes as [objects, (width, height)], in the model's input pixels."""
    images = {image["id"]: tile or (image["width"], image["height"]) for image in coco.images}
    objects = [annotation for annotation in coco.annotations if not annotation["iscrowd"]]
    sizes = np.array([annotation["bbox"][2:] for annotation in objects], float).reshape(-1, 2)
    frames = np.array([images[annotation["image_id"]] for annotation in objects]).reshape(-1, 2)
    if (resize := resize_step(cfg)) is None:
        return sizes
    if not resize.get("keep_ratio"):
        return sizes * resize["scale"] / frames
    return sizes * (sorted(resize["scale"]) / np.sort(frames)).min(axis=1, keepdims=True)
