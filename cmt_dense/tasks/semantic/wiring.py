"""Points a segmenter's config at a folder of images and masks."""

from dataclasses import replace

from mmengine.config import Config

from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.labels.class_table import Classes, find_table, read_classes
from cmt_dense.data.labels.mask_classes import decide_labels, published_for
from cmt_dense.data.labels.mask_labels import Labels
from cmt_dense.data.labels.mask_survey import Survey, survey
from cmt_dense.data.names import match_class
from cmt_dense.data.problems import require_none_fatal
from cmt_dense.data.splits.finding import MASKS
from cmt_dense.data.splits.split import ListedSplit
from cmt_dense.runs.config_tree import datasets_in, dicts_in, type_name
from cmt_dense.tasks.wiring import (
    DataRequest,
    Metainfo,
    replace_datasets,
    retype,
    size_heads,
)

DATASET = "cmt_dense.MaskFolderDataset"


def use_masks(cfg: Config, request: DataRequest) -> None:
    splits, flags = request.choose(MASKS), request.labels
    own = datasets_in(cfg[f"{next(iter(splits))}_dataloader"])[:1]
    stated: Metainfo = next(
        (each.get("metainfo", {}) for each in own if each["type"] == DATASET), {}
    )
    metainfo = request.trained_on or stated
    known = Labels.from_metainfo(metainfo) if metainfo.get("classes") else None
    given = read_classes(flags.class_words) if flags.class_words else None
    if request.trained_on and known and given is None:
        splits = {phase: _by_name_if_renumbered(split, known) for phase, split in splits.items()}
    labels = _decide(list(dict.fromkeys(splits.values())), given, flags.ignore_index, known)
    for phase, split in splits.items():
        fields = split.fields()
        replace_datasets(cfg, phase, type=DATASET, metainfo=labels.to_metainfo(), **fields)
        for step in dicts_in([cfg[f"{phase}_dataloader"], cfg.get("tta_pipeline")]):
            if type_name(step) == "LoadAnnotations":
                step.clear()
                step.update(type="cmt_dense.LoadMask")
        metrics = cfg.get(f"{phase}_evaluator")
        retype(metrics, ("IoUMetric", "CityscapesMetric"), "cmt_dense.IoUMetric")
    # LoadMask turns every ignored value into mmseg's default.
    for part in dicts_in([cfg.model, *(cfg.get(f"{phase}_evaluator") for phase in splits)]):
        part.pop("ignore_index", None)
        part.pop("seg_pad_val", None)
    size_heads(cfg, len(labels.classes))


def _by_name_if_renumbered(split: ListedSplit[Pair], known: Labels) -> ListedSplit[Pair]:
    """For masks whose own table gives the model's classes other values than its training did."""
    table = find_table(split.path) if len(split.batches) == 1 and split.path.is_dir() else None
    if table is None or not all(match_class(name, known.classes) for name in table.names):
        return split
    theirs = (
        table.colours if known.as_colours else None if table.colours else range(len(table.names))
    )
    if [known.value_of(name) for name in table.names] == list(theirs or ()):
        return split
    return ListedSplit((replace(split.batches[0], by_name=True),))


def _decide(
    splits: list[ListedSplit[Pair]],
    classes: Classes | None,
    ignore: int | None,
    known: Labels | None,
) -> Labels:
    pairs = [split.read() for split in splits]
    if published := published_for(pairs[0][0], classes, ignore, known):
        return published  # without reading 20,000 masks, which --skip-image-check then spares
    found = Survey.joined(map(survey, pairs))
    require_none_fatal(found.problems)
    labels = decide_labels(splits[0].path, found, classes, ignore, known)
    require_none_fatal(labels.faults(found.counts(labels)))
    return labels
