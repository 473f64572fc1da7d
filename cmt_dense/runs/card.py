"""Reads and writes the card of an exported file: the metadata about its classes and its run."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cmt_dense.errors import UserError
from cmt_dense.runs.allowed import first_unlisted
from cmt_dense.runs.record import Facts, RunRecord
from cmt_dense.runs.stored_config import blaming_damage, decode, encode, require_known_format
from cmt_dense.runs.upgrade import CARD_KEY, upgrade

_FORMAT = 1
# The lists in `metainfo`, and their item types. mmengine would open a lone string as a file.
_LISTS = {"classes": str, "class_folders": str, "mask_values": int, "mask_ignored": int}
_SWITCHES = ("mask_colours", "mask_smoothed", "reduce_zero_label")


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
        card = card_in(metadata, source)
        return Facts(
            str(source),
            _metainfo(card["metainfo"]),
            _record(card["record"]),
            None if card["threshold"] is None else float(card["threshold"]),
            task=metadata["task"],
        )


def card_in(metadata: Mapping[str, str], source: Path) -> dict[str, Any]:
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
