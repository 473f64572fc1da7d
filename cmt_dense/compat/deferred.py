"""Puts work off until a program imports mmengine, if it ever does."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_WATCHED = ("cmt_dense", "mmengine", "mmcv", "mmdet", "mmseg", "mmpretrain")


def with_mmengine(work: Callable[[], None]) -> None:
    """Does `work` now, or else before the statement that brings mmengine in has returned."""
    if "mmengine" in sys.modules:
        work()
    else:
        sys.meta_path.insert(0, _Watcher(work))


class _Watcher:
    """Waits for the outermost of these packages' imports, so that `work` meets none half done."""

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
        if "mmengine" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._work()

    def _unwatched(self, function: Callable[[Any], Any], argument: Any) -> Any:
        was_busy = self._is_busy
        self._is_busy = True
        try:
            return function(argument)
        finally:
            self._is_busy = was_busy
