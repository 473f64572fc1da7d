"""A model as one safetensors file: its weights, its config and its test pipeline."""

import hashlib
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.config import Config
from safetensors.torch import save
from torch import Tensor

from cmt_dense.compat.checkpoint import DamagedCheckpoint, safetensors_metadata
from cmt_dense.errors import UserError
from cmt_dense.flags.declaring import StrPath
from cmt_dense.runs.config_tree import dicts_in, tested_dataset
from cmt_dense.runs.model_card import ModelCard
from cmt_dense.runs.record import Setup
from cmt_dense.runs.safe_parts import first_unlisted
from cmt_dense.runs.stored_config import blaming_damage

SUFFIX = ".safetensors"
_WEIGHT_SOURCES = ("init_cfg", "pretrained")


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
