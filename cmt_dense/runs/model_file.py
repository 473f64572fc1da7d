"""What an exported file says about its model, and the .safetensors model file."""

import hashlib
import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from mmengine.config import Config
from safetensors.torch import save
from torch import Tensor

from cmt_dense.compat.checkpoint import DamagedCheckpoint, safetensors_metadata
from cmt_dense.errors import UserError
from cmt_dense.options.declaring import StrPath
from cmt_dense.runs.config_tree import dicts_in, tested_dataset
from cmt_dense.runs.record import RunRecord, Setup
from cmt_dense.runs.safety import first_unlisted
from cmt_dense.runs.stored_config import blaming_damage, decode, encode, require_known_format

_FORMAT = 1
_KEY = "cmt_dense"
USUAL_THRESHOLD = 0.3  # mmdet's, for a model that has none of its own
# Each with the type of its items. mmengine would open a lone string as a file.
_LISTS = {"classes": str, "class_folders": str, "mask_values": int, "mask_ignored": int}
_SWITCHES = ("mask_colours", "mask_smoothed", "reduce_zero_label")

SUFFIX = ".safetensors"
_WEIGHT_SOURCES = ("init_cfg", "pretrained")


@dataclass(frozen=True)
class ModelCard:
    task: str
    metainfo: dict[str, Any]
    threshold: float | None  # the best on validation
    record: RunRecord  # without paths, and without what only training needs
    details: Mapping[str, Any] = field(default_factory=dict)  # of one kind of file

    def to_metadata(self, has_threshold: bool) -> dict[str, str]:
        metainfo: dict[str, Any] = {
            k: list(map(t, self.metainfo[k])) for k, t in _LISTS.items() if k in self.metainfo
        }
        metainfo |= {name: True for name in _SWITCHES if self.metainfo.get(name)}
        record = replace(self.record, run_size=None)
        record.set_data(None, self.record.holdouts)
        record = replace(record, accumulate=None, max_time=None, fills_time=None, patience=None)
        whole: dict[str, Any] = {
            "format": _FORMAT,
            "metainfo": metainfo,
            "threshold": self.threshold,
        }
        whole |= {"record": record.to_config(), **self.details}
        # The plain keys are for programs other than ours.
        plain = {"task": self.task, "classes": json.dumps(metainfo["classes"])}
        if has_threshold:
            plain["threshold"] = str(USUAL_THRESHOLD if self.threshold is None else self.threshold)
        if record.tile:
            plain["tile"] = json.dumps(record.tile)
        return {**plain, _KEY: json.dumps(encode(whole))}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], source: object) -> Self:
        if not is_card(metadata):
            raise UserError(
                f"{source}: was not written by `cmt-dense export`, so its model is unknown"
            )
        with blaming_damage(source):
            if _KEY in metadata:
                whole = dict(json.loads(metadata[_KEY], object_hook=decode))
            else:  # an ONNX file of release 0.1
                whole = {"format": _FORMAT, "threshold": metadata.get("threshold"), "record": {}}
                whole["metainfo"] = {"classes": json.loads(metadata["classes"])}
            require_known_format(whole["format"], source, _FORMAT)
            threshold = None if whole["threshold"] is None else float(whole["threshold"])
            metainfo, record = _metainfo(whole["metainfo"]), _record(whole["record"])
            return cls(metadata["task"], metainfo, threshold, record, whole)


def is_card(metadata: Mapping[str, str]) -> bool:
    return _KEY in metadata or {"task", "classes"} <= metadata.keys()


def _listed(values: Any, kind: type) -> tuple[Any, ...]:
    if not isinstance(values, list | tuple) or not all(isinstance(each, kind) for each in values):
        raise TypeError(f"{values!r:.60} is no list of {kind.__name__}")
    return tuple(values)


def _metainfo(values: Mapping[str, Any]) -> dict[str, Any]:
    names = (name for name in _LISTS if name in values or name == "classes")
    lists = {name: _listed(values[name], _LISTS[name]) for name in names}
    return lists | {name: True for name in _SWITCHES if values.get(name)}


def _record(values: Mapping[str, Any]) -> RunRecord:
    stored, record = RunRecord.from_config(values), RunRecord()
    if stored.typical_image:
        width, height = _listed(stored.typical_image, int)
        record.typical_image = (width, height)
    if stored.category_ids:
        record.category_ids = list(_listed(stored.category_ids, int))
    for each in stored.holdouts:
        _listed([each.cut, *each.spared, *each.marks, *each.taken, each.group or ""], str)
    record.set_data(None, [replace(each, seed=int(each.seed)) for each in stored.holdouts])
    record.pixels = stored.pixels
    if stored.tile:
        width, height = _listed(stored.tile, int)
        record.tile = (width, height)
    if unlisted := first_unlisted(stored.fitted_anchors, "fitted_anchors"):
        raise ValueError(unlisted)
    record.fitted_anchors = dict(stored.fitted_anchors) if stored.fitted_anchors else None
    return record


class ModelFile(NamedTuple):
    card: ModelCard
    setup: Setup  # whose config has a model and a test pipeline, and no more
    recipe: str  # the name of the config that it was trained from
    max_objects: int | None  # that its evaluation counted


def is_model_file(path: StrPath) -> bool:
    return Path(path).suffix.lower() == SUFFIX


def require_data_for(model: StrPath, data: object) -> None:
    if is_model_file(model) and data is None:
        raise UserError(f"{model}: a model file holds no data. Pass --data DIR")


def model_file_bytes(
    cfg: Config, state: Mapping[str, Tensor], card: ModelCard, has_threshold: bool, recipe: str
) -> bytes:
    values = deepcopy(cfg).to_dict()
    model, pipeline = values["model"], tested_dataset(values)["pipeline"]
    if values.get("data_preprocessor") is not None:  # as the Runner does
        model.setdefault("data_preprocessor", values["data_preprocessor"])
    for part, name in product(list(dicts_in(model)), _WEIGHT_SOURCES):
        part.pop(name, None)
    if unlisted := first_unlisted({"model": model, "pipeline": pipeline}):
        raise UserError(
            f"{cfg.filename}: cannot be written as one file, because {unlisted}, which is not on "
            "the list of what such a file may build. Keep its work directory"
        )
    counts = (metric.get("max_objects") for metric in dicts_in(values.get("test_evaluator")))
    details: dict[str, Any] = {
        "model": model,
        "pipeline": pipeline,
        "recipe": recipe,
        "sha256": digest_of_tensors(state),
    }
    details["max_objects"] = next(filter(None, counts), None)
    metadata = {"format": "pt", **replace(card, details=details).to_metadata(has_threshold)}
    # Copies, since some heads share one tensor between layers.
    tensors = {k: v.clone(memory_format=torch.contiguous_format) for k, v in state.items()}
    return save(tensors, metadata)


def read_model_file(path: Path) -> ModelFile:
    """Its header alone."""
    return parse_model_file(safetensors_metadata(path), path)


def parse_model_file(metadata: Mapping[str, str], source: Path) -> ModelFile:
    card = ModelCard.from_metadata(metadata, source)
    with blaming_damage(source):
        details = card.details
        model, pipeline = dict(details["model"]), [dict(step) for step in details["pipeline"]]
        if unlisted := first_unlisted({"model": model, "pipeline": pipeline}):
            raise UserError(
                f"{source}: refused, because {unlisted}, which is not on the list of what a model "
                "file may build. Nothing was run"
            )
        if not (pipeline and model["type"]):
            raise ValueError("its pipeline is empty")
        values = {"model": model, "test_dataloader": {"dataset": {"pipeline": pipeline}}}
        cfg = Config(values, cfg_text="\n", filename=str(source))
        counted = int(details["max_objects"] or 0) or None
        return ModelFile(card, Setup(cfg, card.record), str(details["recipe"]), counted)


def require_intact(file: ModelFile, state: Mapping[str, Tensor], source: object) -> None:
    """The format has no checksum of its own."""
    if digest_of_tensors(state) != file.card.details.get("sha256"):
        raise DamagedCheckpoint(f"{source}: damaged; the checksum of its weights is wrong")


def digest_of_tensors(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].detach().flatten().cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()
