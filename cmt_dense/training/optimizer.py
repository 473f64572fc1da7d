"""The Muon optimizer, and the grouping of any optimizer's parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

import torch
from mmengine.optim import DefaultOptimWrapperConstructor
from torch import Tensor, nn

from cmt_dense.kernels.calling import has_fast_bfloat16

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Jordan et al., 2024
_ITERATIONS = 5
_ADAMW_RMS = 0.2  # AdamW's typical update (Liu et al., 2025), so both can share one rate
_FEWEST_INPUTS = 4  # excludes depthwise kernels and the first convolution


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for the weights that mix channels, and AdamW for all the rest.

    It takes AdamW's arguments, and a parameter group with `muon=False` uses AdamW alone.
    `torch.optim.Muon` takes neither convolutions nor the other parameters.

    Orthogonalising can take a third of a CPU's step, while the momentum turns only slowly. With an
    `interval` of n, the matrices take turns, and each moves n times as far on every nth step.
    """

    def __init__(self, params: Any, *args: Any, interval: int = 1, **options: Any) -> None:
        super().__init__(params, *args, **options)
        self.interval = interval

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure is not None else None
        held = {}
        turns = count()
        for group in self.param_groups:
            weights = list(
                filter(_mixes_channels, group["params"] if group.get("muon", True) else ())
            )
            if not weights:
                continue
            self._add_to_momenta(weights, group["betas"][0])
            for batch in _batches(weights):
                if (int(self.state[batch[0]]["step"]) + next(turns)) % self.interval == 0:
                    self._update(batch, group)
            for weight in weights:
                held[weight] = weight.grad
                weight.grad = None  # so that AdamW skips it
        self._adamw_step()
        for weight, gradient in held.items():
            weight.grad = gradient
        return loss

    def _adamw_step(self) -> None:
        """Runs AdamW, by its fused kernel on a CPU, where it would take one tensor at a time.

        The constructor's `fused` would also tell a loss scaler to leave overflows to AdamW.
        """
        groups = [
            group
            for group in self.param_groups
            if group["fused"] is None and all(each.is_cpu for each in group["params"])
        ]
        for group in groups:
            group["fused"] = True
        super().step()
        for group in groups:
            group["fused"] = None

    @torch.no_grad()
    def _add_to_momenta(self, weights: list[Any], beta: float) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:  # AdamW's loader expects a step
                state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        torch._foreach_add_([state["step"] for state in states], torch.ones(()))
        averages = [state["exp_avg"] for state in states]
        torch._foreach_lerp_(averages, [weight.grad for weight in weights], 1 - beta)

    @torch.no_grad()
    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        """Applies one Muon step to weights of the same shape."""
        gradients = [weight.grad for weight in weights]
        averages = [self.state[weight]["exp_avg"] for weight in weights]
        ahead = torch.stack(torch._foreach_lerp(gradients, averages, group["betas"][0]))
        directions = orthogonalised(ahead.flatten(2).squeeze(0)).reshape(ahead.shape).to(ahead)
        rate = group["lr"] * self.interval
        size = max(ahead.flatten(2).shape[1:])
        torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])
        torch._foreach_add_(weights, directions.unbind(), alpha=-rate * _ADAMW_RMS * size**0.5)


def _mixes_channels(weight: Tensor) -> bool:
    return weight.ndim > 1 and weight.shape[1] >= _FEWEST_INPUTS and weight.grad is not None


def _batches(weights: Iterable[Tensor]) -> list[list[Tensor]]:
    """Groups the weights into batches that are orthogonalised together.

    In float32, a CPU does best with one matrix at a time, which stays in its cache. In bfloat16
    each product is costly to start, and so is each kernel on a GPU.
    """
    weights = list(weights)
    if not has_fast_bfloat16() and any(weight.is_cpu for weight in weights):
        return [[weight] for weight in weights]
    by_kind = defaultdict(list)
    for weight in weights:
        by_kind[weight.shape, weight.dtype, weight.device].append(weight)
    return list(by_kind.values())


def orthogonalised(matrix: Tensor) -> Tensor:
    """Returns the matrix, or each one of a batch, with its singular values moved close to 1."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalised(matrix.mT).mT
    x = matrix / (torch.linalg.matrix_norm(matrix, keepdim=True) + 1e-7)
    x = x.to(torch.bfloat16 if matrix.is_cpu and has_fast_bfloat16() else torch.float32)
    add_product = torch.addmm if matrix.ndim == 2 else torch.baddbmm
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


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
