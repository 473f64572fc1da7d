"""Finds the --cfg-options that nothing will read, since mmengine silently accepts any key."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

from cmt_dense.runs.record import RECORD_KEYS

_PHASES = ("train", "val", "test")
# The top-level keys that mmengine's Runner reads, and then those that we do.
_READ = {
    *(f"{phase}_{part}" for phase in _PHASES for part in ("dataloader", "cfg")),
    *("model", "work_dir", "val_evaluator", "test_evaluator", "optim_wrapper", "param_scheduler"),
    *("auto_scale_lr", "default_hooks", "custom_hooks", "data_preprocessor", "load_from", "resume"),
    *("launcher", "env_cfg", "log_processor", "log_level", "visualizer", "default_scope"),
    *("randomness", "experiment_name", "compile", "sync_bn", "find_unused_parameters"),
    *("model_wrapper_cfg", "runner_type", "custom_imports", "tta_model", "tta_pipeline"),
    *("benchmark", "fit_anchors", "fit_nms", "default_workers", "published_weights", *RECORD_KEYS),
}
_ALIKE = 0.8


def idle_overrides(values: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """Returns a warning for each of `keys` that nothing will read.

    Keys of a dict with a `type` are not checked: its class rejects a wrong one by itself.
    """
    warnings = []
    for key in keys:
        root, *rest = key.split(".")
        if root not in _READ:
            real = [*_READ, *_keys_under({name: values[name] for name in _READ & {*values}})]
            cause = "was used up as the config was read" if root in values else "is not a setting"
            warnings.append(
                f"--cfg-options {key} changes nothing, unless code of your own reads it: "
                f"{root} {cause}. The nearest real key is {_nearest(key, real)}"
            )
            continue
        node = values.get(root)
        place = root
        while rest and (child := _children(node).get(rest[0])) is not None:
            node = child
            place = f"{place}.{rest.pop(0)}"
        if rest and isinstance(node, Mapping) and not {"type", rest[0]} & {*node}:
            alike = [k for k in _keys_under(node, place) if _likeness(k, rest[0]) >= _ALIKE]
            if alike:
                warnings.append(
                    f"--cfg-options {key} is not in the config, and most likely changes nothing. "
                    f"The nearest real key is {_nearest(key, alike)}"
                )
    return warnings


def _children(node: Any) -> dict[str, Any]:
    if isinstance(node, list) and all(isinstance(item, Mapping) for item in node):
        return {str(index): item for index, item in enumerate(node)}
    return {str(key): item for key, item in node.items()} if isinstance(node, Mapping) else {}


def _keys_under(node: Any, place: str = "") -> Iterator[str]:
    for name, child in _children(node).items():
        yield (key := f"{place}.{name}".lstrip("."))
        yield from _keys_under(child, key)


def _likeness(first: str, second: str) -> float:
    """Returns how similar the last parts of two dotted keys are, from 0 to 1."""
    return SequenceMatcher(None, first.rpartition(".")[2], second.rpartition(".")[2]).ratio()


def _nearest(key: str, real: Iterable[str]) -> str:
    def closeness(other: str) -> float:
        return 3 * _likeness(key, other) + SequenceMatcher(None, key, other).ratio()

    return max(sorted(real), key=closeness)
