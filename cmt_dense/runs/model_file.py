"""Reads and writes .safetensors model files, and the metadata (card) of any exported file."""

import hashlib
import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from safetensors.torch import save
from torch import Tensor

from cmt_dense.compat.checkpoint import DamagedCheckpoint, safetensors_metadata
from cmt_dense.errors import UserError
from cmt_dense.options.declaring import StrPath
from cmt_dense.runs.allowed import first_excess, first_unlisted
from cmt_dense.runs.config_tree import dicts_in, drop_teacher, tested_dataset
from cmt_dense.runs.record import Facts, RunRecord
from cmt_dense.runs.stored_config import blaming_damage, decode, encode, require_known_format
from cmt_dense.runs.upgrade import CARD_KEY, upgrade

_FORMAT = 1
# The lists in `metainfo`, and their item types. mmengine would open a lone string as a file.
_LISTS = {"classes": str, "class_folders": str, "mask_values": int, "mask_ignored": int}
_SWITCHES = ("mask_colours", "mask_smoothed", "reduce_zero_label")

SUFFIX = ".safetensors"
_WEIGHT_SOURCES = ("init_cfg", "pretrained")


def card_of(facts: Facts, shown_threshold: float | None, **details: Any) -> dict[str, str]:
    """Returns the metadata of an exported file. It holds no path, and nothing that only trains.

    Args:
        shown_threshold: The least score worth showing, if the model's predictions have scores.
        details: Further fields of the card, which only one kind of file needs.
    """
    metainfo: dict[str, Any] = {
        name: list(map(kind, facts.metainfo[name]))
        for name, kind in _LISTS.items()
        if name in facts.metainfo
    }
    metainfo |= {name: True for name in _SWITCHES if facts.metainfo.get(name)}
    record = _record(facts.record.to_config())
    card = {
        "format": _FORMAT,
        "metainfo": metainfo,
        "threshold": facts.threshold,
        "record": record.to_config(),
        **details,
    }
    # The plain keys are for programs other than ours.
    plain = {"task": str(facts.task), "classes": json.dumps(metainfo["classes"])}
    if shown_threshold is not None:
        plain["threshold"] = str(shown_threshold)
    if record.tile:
        plain["tile"] = json.dumps(record.tile)
    return {**plain, CARD_KEY: json.dumps(encode(card))}


def facts_of_card(metadata: Mapping[str, str], source: Path) -> Facts:
    """Reads what `card_of` wrote, apart from its details."""
    with blaming_damage(source):
        card = _card_in(metadata, source)
        return Facts(
            str(source),
            _metainfo(card["metainfo"]),
            _record(card["record"]),
            None if card["threshold"] is None else float(card["threshold"]),
            task=metadata["task"],
        )


def _card_in(metadata: Mapping[str, str], source: Path) -> dict[str, Any]:
    metadata = upgrade(metadata)
    if CARD_KEY not in metadata:
        raise UserError(f"{source}: was not written by `cmt-dense export`, so its model is unknown")
    card = dict(json.loads(metadata[CARD_KEY], object_hook=decode))
    require_known_format(card["format"], source, _FORMAT)
    return card


def _listed(values: Any, kind: type) -> tuple[Any, ...]:
    if not isinstance(values, list | tuple) or not all(isinstance(each, kind) for each in values):
        raise TypeError(f"{values!r:.60} is no list of {kind.__name__}")
    return tuple(values)


def _metainfo(values: Mapping[str, Any]) -> dict[str, Any]:
    names = (name for name in _LISTS if name in values or name == "classes")
    lists = {name: _listed(values[name], _LISTS[name]) for name in names}
    return lists | {name: True for name in _SWITCHES if values.get(name)}


def _record(values: Mapping[str, Any]) -> RunRecord:
    """Keeps the fields that an exported file may hold, and checks their types."""
    stored = RunRecord.from_config(values)
    record = RunRecord()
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
    record.max_objects = int(stored.max_objects or 0) or None
    record.unsafe_augmentations = list(_listed(stored.unsafe_augmentations or (), str)) or None
    return record


def is_model_file(path: StrPath) -> bool:
    return Path(path).suffix.lower() == SUFFIX


def model_file_bytes(
    cfg: Config, state: Mapping[str, Tensor], facts: Facts, shown_threshold: float | None
) -> bytes:
    """Returns a model file, which holds the weights, the model's config and its test pipeline."""
    values = deepcopy(cfg).to_dict()
    model = values["model"]
    pipeline = tested_dataset(values)["pipeline"]
    if values.get("data_preprocessor") is not None:  # as the Runner does
        model.setdefault("data_preprocessor", values["data_preprocessor"])
    drop_teacher(model)
    for part, name in product(list(dicts_in(model)), _WEIGHT_SOURCES):
        part.pop(name, None)
    if unlisted := first_unlisted({"model": model, "pipeline": pipeline}):
        raise UserError(
            f"{cfg.filename}: cannot be written as one file, because {unlisted}, which is not on "
            "the list of what such a file may build. Keep its work directory"
        )
    if excess := first_excess({"model": model, "pipeline": pipeline}):
        raise UserError(
            f"{cfg.filename}: cannot be written as one file, because {excess}. Keep its work "
            "directory"
        )
    counts = (metric.get("max_objects") for metric in dicts_in(values.get("test_evaluator")))
    details: dict[str, Any] = {
        "model": model,
        "pipeline": pipeline,
        "recipe": facts.recipe,
        "sha256": digest_of_tensors(state),
    }
    details["max_objects"] = next(filter(None, counts), None)
    metadata = {"format": "pt", **card_of(facts, shown_threshold, **details)}
    # Copies, since some heads share one tensor between layers.
    tensors = {k: v.clone(memory_format=torch.contiguous_format) for k, v in state.items()}
    return save(tensors, metadata)


def read_model_file(path: Path) -> Facts:
    """Returns a model file's facts, and reads only its header."""
    return facts_of_model_file(safetensors_metadata(path), path)


def facts_of_model_file(
    metadata: Mapping[str, str], source: Path, state: Mapping[str, Tensor] | None = None
) -> Facts:
    """Parses a model file's header. Given its tensors as `state`, it checks those too."""
    facts = facts_of_card(metadata, source)
    with blaming_damage(source):
        card = _card_in(metadata, source)
        model = dict(card["model"])
        pipeline = [dict(step) for step in card["pipeline"]]
        parts = {"model": model, "pipeline": pipeline}
        if unlisted := first_unlisted(parts):
            raise UserError(
                f"{source}: refused, because {unlisted}, which is not on the list of what a model "
                "file may build. Nothing was run"
            )
        if excess := first_excess(parts):
            raise UserError(f"{source}: refused, because {excess}")
        if not (pipeline and model["type"]):
            raise ValueError("its pipeline is empty")
        if state is not None and digest_of_tensors(state) != card.get("sha256"):
            raise DamagedCheckpoint(f"{source}: damaged; the checksum of its weights is wrong")
        values = {"model": model, "test_dataloader": {"dataset": {"pipeline": pipeline}}}
        return replace(
            facts,
            cfg=Config(values, cfg_text="\n", filename=str(source)),
            recipe=str(card["recipe"]),
            max_objects=int(card["max_objects"] or 0) or None,
        )


def digest_of_tensors(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].detach().flatten().cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()
