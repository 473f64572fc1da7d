"""Finds a base such as "mmdet::_base_/default_runtime.py" without reading the model zoo's index.

For each such base, mmengine scans every installed package twice and parses a hundred YAML files,
which takes seconds. Can go when it looks for the file first.
"""

from importlib.util import find_spec
from pathlib import Path

from mmengine.config import Config

_PACKAGES = ("mmdet", "mmseg", "mmpretrain")


def install() -> None:
    stock = Config._get_cfg_path

    def find_base(cfg_path: str, filename: str) -> tuple[str, str | None]:
        package, _, name = cfg_path.partition("::")
        if package in _PACKAGES and (spec := find_spec(package)) and spec.origin:
            path = Path(spec.origin).parent / ".mim" / "configs" / name
            if path.is_file():
                return str(path), package
        return stock(cfg_path, filename)

    Config._get_cfg_path = staticmethod(find_base)
