"""Loads a config, and walks its nested dicts."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmt_dense import shipped
from cmt_dense.compat.environment import require_mmpretrain
from cmt_dense.engine.overrides import idle_overrides
from cmt_dense.engine.vetting import vet
from cmt_dense.engine.work_dir import RUN_FILE, read_run_config
from cmt_dense.errors import UserError, warn

LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """`source` is a config file, the name of a shipped config, or a work directory."""
    path = Path(source)
    if path.name == RUN_FILE:
        path = path.parent
    if path.is_dir() and (str(source) not in shipped.config_names() or (path / RUN_FILE).exists()):
        cfg = read_run_config(path)
        foreign = vet(cfg.to_dict(), path / RUN_FILE)
    else:
        cfg, foreign = _read_file(path if path.is_file() else _shipped(path)), []
    if "model" not in cfg:
        raise UserError(f"{source}: not a complete config; it has no `model`")
    if is_classifier(cfg):
        require_mmpretrain(source)
    idle = idle_overrides(cfg.to_dict(), overrides or ())
    for line in idle:
        warn(line)
    vars(cfg)["_warnings"] = [*foreign, *idle]
    if any(key.endswith("num_workers") for key in overrides or ()):
        cfg.default_workers = None  # so that the number stays, even where it is the default
    try:
        cfg.merge_from_dict(dict(overrides or {}))
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"--cfg-options does not fit {source}: {error}") from error
    return cfg


def loading_warnings(cfg: Config) -> list[str]:
    """Those that `load_config` gave, before the run had a log."""
    return vars(cfg).get("_warnings", [])


def dicts_in(node: Any) -> Iterator[Any]:
    """Every dict at or under `node`, each before those inside it."""
    if isinstance(node, Mapping):
        yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for item in node:
            yield from dicts_in(item)


def datasets_in(node: Any) -> list[Any]:
    """The data sets that read files, inside any wrappers that repeat or mix them."""
    return [part for part in dicts_in(node) if {"ann_file", "data_root", "data_prefix"} & {*part}]


def is_semantic(cfg: Config) -> bool:
    """Whether the model labels pixels, as opposed to finding objects."""
    return "decode_head" in _unwrapped(cfg)


def is_classifier(cfg: Config) -> bool:
    return type_name(_unwrapped(cfg)) == "ImageClassifier"


def type_name(node: Mapping[str, Any]) -> str:
    """A dict's `type` without its scope: "Resize" for "mmdet.Resize"."""
    kind = node.get("type", "")
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def _unwrapped(cfg: Config) -> Any:
    return cfg.model.get("module", cfg.model)  # as --tta wraps it


def _shipped(path: Path) -> Path:
    # The docs write configs/NAME.py, which should work outside a checkout too.
    return Path(shipped.config(path.name if path.parent == Path("configs") else str(path)))


def _read_file(path: Path) -> Config:
    if path.suffix not in (".py", ".json", ".yaml", ".yml"):
        raise UserError(f"{path}: not a config, which is a .py, .json or .yaml file")
    try:
        return Config.fromfile(str(path))
    except Exception as error:  # A config is the user's own code, and can raise anything.
        if isinstance(error, ImportError) and "mmpretrain" in str(error):
            require_mmpretrain(path)
        raise UserError(f"{path}: {type(error).__name__}: {error}") from error
