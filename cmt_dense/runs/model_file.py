"""Reads and writes .safetensors model files."""

import hashlib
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
from cmt_dense.runs.card import card_in, card_of, facts_of_card
from cmt_dense.runs.config_tree import dicts_in, drop_teacher, tested_dataset
from cmt_dense.runs.record import Facts
from cmt_dense.runs.stored_config import blaming_damage

SUFFIX = ".safetensors"
_WEIGHT_SOURCES = ("init_cfg", "pretrained")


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
        card = card_in(metadata, source)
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
