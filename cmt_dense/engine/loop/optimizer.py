"""Builds an optimizer with few parameter groups."""

from typing import Any

from mmengine.optim import DefaultOptimWrapperConstructor
from torch import nn


class GroupedOptimWrapperConstructor(DefaultOptimWrapperConstructor):
    """Follows `paramwise_cfg` as mmengine does, then merges the groups of equal settings.

    mmengine gives each tensor a group of its own. CMT has hundreds of small tensors, and PyTorch's
    batched optimizer kernels work within a group only.
    """

    def add_params(
        self, params: list[dict[str, Any]], module: nn.Module, prefix: str = "", **options: Any
    ) -> None:
        super().add_params(params, module, prefix=prefix, **options)
        if prefix:  # a recursive call, for a submodule
            return
        merged: dict[str, dict[str, Any]] = {}
        for group in params:
            tensors = group.pop("params")
            key = repr(sorted(group.items()))
            merged.setdefault(key, {**group, "params": []})["params"].extend(tensors)
        params[:] = merged.values()
