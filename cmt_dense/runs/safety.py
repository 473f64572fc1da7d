"""Keeps a work directory's config, which may be a stranger's, from running code.

Unlike a model file's, it may name third-party classes, so `vet` checks those names.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from mmengine.registry import FUNCTIONS
from mmengine.utils import get_object_from_string, import_modules_from_strings

from cmt_dense.console import warn
from cmt_dense.errors import UserError
from cmt_dense.runs.config_tree import leaves_in

_FAMILIAR = {
    "cmt_dense",
    "mmengine",
    "mmcv",
    "mmdet",
    "mmseg",
    "mmpretrain",
    "torch",
    "torchvision",
}
# The keys whose values OpenMMLab looks up in a registry, or else imports.
_BUILT = re.compile(r"type|.+_type|constructor|padding_mode|norm_layer|act|.*(policy|_fn)")
_SCOPE_KEYS = ("default_scope", "_scope_")
# OpenMMLab passes the values of these keys, and the type of an NMS, to eval().
_EVALUATED = {"warp_mode": r"cv2\.MOTION_[A-Z]+", "dtype": r"[\w.]*"}
_NMS = r"nms|soft_nms|nms_match|nms_rotated|nms_quadri"


class _Entry(NamedTuple):
    place: str  # as in --cfg-options
    key: str
    value: str


def vet(values: Mapping[str, Any], source: Path) -> list[str]:
    """Checks the names in a stored config before anything is built, and imports what it needs.

    OpenMMLab calls whatever a `type` names, by any import path. Here it must be a class from
    outside Python's standard library, or a name that a library has registered for configs.
    Returns the warnings that were printed about third-party modules.
    """
    return _Vetting(source).run(values)


class _Vetting:
    def __init__(self, source: Path) -> None:
        self.source = source
        self.announced: dict[str, str] = {}

    def run(self, values: Mapping[str, Any]) -> list[str]:
        entries = list(_entries(values))
        imported = [
            e for e in entries if e.key in _SCOPE_KEYS or e.place.startswith("custom_imports.")
        ]
        built = [entry for entry in entries if _BUILT.fullmatch(entry.key)]
        for entry in entries:
            is_nms = entry.place.endswith(("nms.type", "nms_cfg.type"))
            allowed = _NMS if is_nms else _EVALUATED.get(entry.key)
            if allowed and not re.fullmatch(allowed, entry.value):
                self._refuse(entry, "OpenMMLab would run it as Python")
        # A word such as "random" is an ordinary value of crop_type.
        paths = [entry for entry in built if entry.key == "type" or "." in entry.value]
        for entry in (*imported, *paths):
            self._require_harmless_path(entry, entry.value)

        for entry in imported:
            self._announce(entry.value)
        try:
            import_modules_from_strings(**values.get("custom_imports") or {"imports": None})
        except (ImportError, TypeError) as error:
            message = f"{self.source}: one of its custom_imports is missing ({error})"
            raise UserError(message) from error
        for entry in paths:
            self._require_class(entry, entry.value)
        return list(self.announced.values())

    def _require_harmless_path(self, entry: _Entry, name: str) -> None:
        package, *rest = name.split(".")
        if package in sys.stdlib_module_names:
            self._refuse(entry, "it is in Python's standard library")
        if any(part.startswith("__") for part in rest):
            self._refuse(entry, "it reaches into Python's internals")

    def _require_class(self, entry: _Entry, name: str) -> None:
        package, _, rest = name.partition(".")
        found = None
        if package.isidentifier() and (package in sys.modules or find_spec(package)):
            self._require_harmless_path(entry, name)
            self._announce(name)
            found = get_object_from_string(name)
        if isinstance(found, type):
            if found.__module__.partition(".")[0] in sys.stdlib_module_names:
                self._refuse(entry, "it is in Python's standard library")
        elif callable(found) and found not in FUNCTIONS.module_dict.values():
            self._refuse(entry, "it is a function, and not a class")
        if found is None and "." in rest:  # a scope, after which mmengine resolves the rest alone
            self._require_class(entry, rest)

    def _announce(self, name: str) -> None:
        package = name.partition(".")[0]
        if package not in _FAMILIAR and name not in self.announced:
            line = f"{self.source} imports {name!r}, which is not part of cmt-dense or OpenMMLab"
            warn(line)
            self.announced[name] = line

    def _refuse(self, entry: _Entry, reason: str) -> NoReturn:
        raise UserError(
            f"{self.source}: refused, because {entry.place!r} is {entry.value!r}: {reason}. It was "
            "not called. If the run is your own, name its .py config and a checkpoint in its place"
        )


def _entries(values: Mapping[str, Any]) -> Iterator[_Entry]:
    return (_Entry(*leaf) for leaf in leaves_in(values) if isinstance(leaf[2], str))
