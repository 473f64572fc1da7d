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


def datasets_in(node: Any) -> list[Any]:
    """Returns the data sets that read files, inside any wrappers that repeat or mix them."""
    return [part for part in dicts_in(node) if {"ann_file", "data_root", "data_prefix"} & {*part}]


def type_name(node: Mapping[str, Any]) -> str:
    """Returns a dict's `type` without its scope: "Resize" for "mmdet.Resize"."""
    kind = node.get("type", "")
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def tested_dataset(cfg: Any) -> Any:
    """Returns the part of the test loader's config that holds the pipeline."""
    return next(part for part in dicts_in(cfg["test_dataloader"]) if "pipeline" in part)
