"""Builds an optimizer with few parameter groups."""

from typing import Any

from mmengine.optim import DefaultOptimWrapperConstructor
from torch import nn


class GroupedOptimWrapperConstructor(DefaultOptimWrapperConstructor):
    """Follows `paramwise_cfg` as mmengine does, then merges the groups of equal settings.

    mmengine gives each tensor a group of its own. CMT has hundreds of small tensors, and PyTorch's
    batched optimizer kernels work within a group only.

    `paramwise_cfg` may also hold `backbone_lr_mult`. Unlike a custom key, which overrides every
    other rule, it changes only the rate.
    """

    def add_params(
        self, params: list[dict[str, Any]], module: nn.Module, prefix: str = "", **options: Any
    ) -> None:
        super().add_params(params, module, prefix=prefix, **options)
        if prefix:  # a recursive call, for a submodule
            return
        factor = self.paramwise_cfg.get("backbone_lr_mult", 1)
        slowed = set() if factor == 1 else set(module.get_submodule("backbone").parameters())
        merged: dict[str, dict[str, Any]] = {}
        for group in params:
            tensors = group.pop("params")
            if tensors[0] in slowed:
                group["lr"] = group.get("lr", self.base_lr) * factor
            key = repr(sorted(group.items()))
            merged.setdefault(key, {**group, "params": []})["params"].extend(tensors)
        params[:] = merged.values()
