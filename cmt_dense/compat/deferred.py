"""Puts work off until a program imports mmengine, if it ever does."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_WATCHED = ("cmt_dense", "mmengine", "mmcv", "mmdet", "mmseg", "mmpretrain")


def with_mmengine(work: Callable[[], None]) -> None:
    """Calls `work` now if mmengine is imported, or else at the end of the import that loads it."""
    if sys.modules.get("mmengine"):
        work()
    else:
        sys.meta_path.insert(0, _Watcher(work))


class _Watcher:
    """An import hook that calls `work` after the outermost import of a watched package.

    Waiting that long means that `work` never sees a partly imported module.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._is_busy = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._is_busy or name.partition(".")[0] not in _WATCHED:
            return None
        spec = self._unwatched(find_spec, name)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            execute = spec.loader.exec_module
            vars(spec.loader)["exec_module"] = lambda module: self._execute(execute, module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        self._unwatched(execute, module)
        if sys.modules.get("mmengine") and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._work()

    def _unwatched(self, function: Callable[[Any], Any], argument: Any) -> Any:
        was_busy = self._is_busy
        self._is_busy = True
        try:
            return function(argument)
        finally:
            self._is_busy = was_busy
