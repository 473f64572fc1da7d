"""Walks a config's nested dicts."""

from collections.abc import Iterator, Mapping
from typing import Any

LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")


def dicts_in(node: Any) -> Iterator[Any]:
    """Yields every dict at or under `node`, parents before their children."""
    if isinstance(node, Mapping):
        yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for item in node:
            yield from dicts_in(item)


def settings_in(node: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting that holds no further dict, with its key as --cfg-options takes it."""
    for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
        inner = f"{place}.{key}".lstrip(".")
        if next(dicts_in(value), None) is None:
            yield inner, value
        else:
            yield from settings_in(value, inner)


def listed(value: Any) -> list[Any]:
    """Returns as a list a setting that may hold one value, several or none."""
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def datasets_in(node: Any) -> list[Any]:
    """Returns the data sets that read files, inside any wrappers that repeat or mix them."""
    return [part for part in dicts_in(node) if {"ann_file", "data_root", "data_prefix"} & {*part}]


def type_name(node: Mapping[str, Any]) -> str:
    """Returns a dict's `type` without its scope: "Resize" for "mmdet.Resize"."""
    kind = node.get("type", "")
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def drop_teacher(model: Any) -> None:
    """Leaves the student of one of mmdet's distilling detectors, which is all that predicts."""
    if type_name(model) in ("KnowledgeDistillationSingleStageDetector", "LAD"):
        model["type"] = "SingleStageDetector"
        for key in [key for key in model if "teacher" in key]:
            del model[key]


def tested_dataset(cfg: Any) -> Any:
    """Returns the part of the test loader's config that holds the pipeline."""
    return next(part for part in dicts_in(cfg["test_dataloader"]) if "pipeline" in part)


def leaves_in(node: Any, place: str = "", key: str = "") -> Iterator[tuple[str, str, Any]]:
    """Yields the place, the nearest key and the value of everything that is no dict or list."""
    if isinstance(node, Mapping):
        for name, item in node.items():
            yield from leaves_in(item, f"{place}.{name}".lstrip("."), str(name))
    elif isinstance(node, list | tuple):
        for index, item in enumerate(node):
            yield from leaves_in(item, f"{place}.{index}", key)
    else:
        yield place, key, node
