"""Patches mmengine's Config to find base configs quickly, and to write `{{…}}` safely."""

import re
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

from mmengine.config import Config

_PACKAGES = ("mmdet", "mmseg", "mmpretrain")


def stock_config(name: str) -> Path | None:
    """Returns the path that a name such as "mmdet::atss/…" stands for, or None for another name."""
    package, marker, rest = name.partition("::")
    if marker and package in _PACKAGES and (spec := find_spec(package)) and spec.origin:
        return Path(spec.origin).parent / ".mim" / "configs" / rest
    return None


def speed_up_bases() -> None:
    """Makes Config find a base such as "mmdet::_base_/default_runtime.py" directly.

    For each such base, mmengine scans every installed package twice and parses the hundred YAML
    files of the model zoo's index, which takes seconds. Can go when it looks for the file first.
    """
    stock = Config._get_cfg_path

    def find_base(cfg_path: str, filename: str) -> tuple[str, str | None]:
        if (path := stock_config(cfg_path)) and path.is_file():
            return str(path), cfg_path.partition("::")[0]
        return stock(cfg_path, filename)

    Config._get_cfg_path = staticmethod(find_base)


class _LiteralConfig(Config):
    """A Config that escapes text such as `{{fileDirname}}` when it is written out as Python.

    mmengine expands such text on loading, even in a string. Can go when `Config.dump` escapes it.
    """

    @property
    def pretty_text(self) -> str:
        # Outside a string, two braces never meet: a dict cannot be a key.
        return re.sub(r"\{(?=\{)", r"\\x7b", super().pretty_text)


def literal(cfg: Config, formatted: bool = True) -> Config:
    """Returns a copy of `cfg` whose text loads as the same values.

    `formatted=False` skips formatting that text, which takes a second.
    """
    copy: Config = _LiteralConfig.__new__(_LiteralConfig)
    vars(copy).update(vars(deepcopy(cfg)), _format_python_code=formatted)
    return copy
