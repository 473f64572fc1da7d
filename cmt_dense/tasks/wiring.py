"""What every task needs to point a config at its data."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config

from cmt_dense.data.splits.choice import choose_splits
from cmt_dense.data.splits.drawing import HoldoutOptions
from cmt_dense.data.splits.finding import AnySplit, Data, LabelKind
from cmt_dense.data.splits.holdout import Holdout
from cmt_dense.errors import UserError
from cmt_dense.flags.shared import LabelOptions
from cmt_dense.runs.config_tree import datasets_in, dicts_in, type_name

Metainfo = Mapping[str, Any]  # OpenMMLab's description of a data set: `classes`, and more
LABEL_READERS = ("LoadAnnotations", "LoadMask", "LoadPanopticAnnotations")
_HEADS = ("decode_head", "auxiliary_head", "panoptic_head", "rpn_head", "bbox_head", "head")
_PRETRAINED_PARTS = ("SumNeck", "LightHead", "LightMaskHead")
_KEPT_DATASET_FIELDS = ("pipeline", "indices", "test_mode", "_scope_")


@dataclass
class DataRequest:
    data: Data
    splits: Mapping[str, str]  # the split that each phase ("train", "val" or "test") reads
    labels: LabelOptions
    trained_on: Metainfo  # a checkpoint's classes, which win over the data's own order
    holdout: HoldoutOptions
    drawn: Sequence[Holdout] = ()  # what `choose` set aside
    was_searched: bool = False

    def choose(self, kind: LabelKind[AnySplit]) -> dict[str, AnySplit]:
        """By phase."""
        found, wanted = kind.find(self.data), self.splits.values()
        chosen = choose_splits(self.data, found, wanted, self.holdout, "train" in self.splits)
        self.drawn = next(filter(None, (chosen[name].holdouts for name in wanted)), ())
        self.was_searched = True
        return {phase: chosen[name] for phase, name in self.splits.items()}


def only_dataset(cfg: Config, phase: str) -> Any:
    datasets = datasets_in(cfg.get(f"{phase}_dataloader"))
    return datasets[0] if datasets and all(d == datasets[0] for d in datasets) else {}


def replace_datasets(cfg: Config, phase: str, **fields: Any) -> None:
    """Each keeps its pipeline."""
    if not (datasets := datasets_in(cfg[f"{phase}_dataloader"])):
        raise UserError(f"--data: found no data set that reads files in {cfg.filename}")
    for dataset in datasets:
        kept = {field: dataset[field] for field in _KEPT_DATASET_FIELDS if field in dataset}
        dataset.clear()
        dataset.update(kept, **fields)


def takes_weights(part: Any) -> bool:
    """Whether a neck or a head can start from a detector that `pretrain` wrote."""
    return isinstance(part, Mapping) and type_name(part) in _PRETRAINED_PARTS


def retype(node: Any, names: Collection[str], new: str) -> None:
    for part in dicts_in(node):
        if type_name(part) in names:
            part["type"] = new


def size_heads(cfg: Config, count: int) -> None:
    for part in dicts_in([cfg.model, cfg.get("data_preprocessor")]):
        if "num_things_classes" in part:  # mmdet's Mask2Former; COCO files hold things alone
            old = part["num_things_classes"] + part.get("num_stuff_classes", 0)
            part.update(num_things_classes=count, num_stuff_classes=0)
        elif "num_classes" in part:
            old, part["num_classes"] = part["num_classes"], count
            is_decode_head = "channels" in part
            if is_decode_head and old != count:
                part.pop("out_channels", None)
        else:
            continue
        if old == count:
            continue
        for loss in dicts_in(part):
            weights = loss.get("class_weight")
            if isinstance(weights, list | tuple) and len(weights) in (old, old + 1):
                # The old classes' weights mean nothing here. An extra one is for "no object".
                loss["class_weight"] = [1.0] * count + list(weights[old:])


def set_backbone_widths(model: Any, old: Sequence[int], new: Sequence[int]) -> None:
    """Changes the parts of a config's `model` that read the backbone's maps, of widths `old`."""
    necks = [neck for neck in _listed(model.get("neck")) if "in_channels" in neck]
    heads = [head for name in _HEADS for head in _listed(model.get(name))]
    for reader in necks[:1] or heads:
        levels, widths = reader.get("in_index"), reader.get("in_channels")
        if isinstance(levels, int):
            reader["in_channels"] = new[levels]
        elif levels is not None:
            reader["in_channels"] = [new[level] for level in levels]
        elif isinstance(widths, int):
            reader["in_channels"] = new[-1] if widths == old[-1] else widths
        elif widths is not None:  # YOLOv3's neck lists them coarsest first
            reader["in_channels"] = list(new if list(widths) == list(old) else new[::-1])
        if reader.get("c1_in_channels"):  # DeepLabV3+
            reader["c1_in_channels"] = new[0]
    if necks and type_name(necks[0]) == "SumNeck" and (passed := necks[0].get("start_level")):
        for head in heads:
            head["in_channels"] = [*new[:passed], *head["in_channels"][passed:]]


def _listed(part: Any) -> list[Any]:
    return list(part) if isinstance(part, list | tuple) else [part] if part else []
