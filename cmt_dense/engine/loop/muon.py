"""The optimizer of the small segmentation recipes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Jordan et al., 2024
_ITERATIONS = 5
_ADAMW_RMS = 0.2  # of a typical update (Liu et al., 2025), so that one rate serves both rules
_FEWEST_INPUTS = 4  # leaves out depthwise kernels, and the one that reads the image


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for the weights that mix channels, and AdamW for all the rest.

    It takes AdamW's arguments, and a parameter group with `muon=False` uses AdamW alone.
    `torch.optim.Muon` takes neither convolutions nor the other parameters.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure is not None else None
        held = {}
        for group in self.param_groups:
            for weight in group["params"] if group.get("muon", True) else ():
                mixes_channels = weight.ndim > 1 and weight.shape[1] >= _FEWEST_INPUTS
                if mixes_channels and weight.grad is not None:
                    self._update(weight, weight.grad, group)
                    held[weight], weight.grad = weight.grad, None  # so that AdamW skips it
        super().step()
        for weight, gradient in held.items():
            weight.grad = gradient
        return loss

    @torch.no_grad()
    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, beta = self.state[weight], group["betas"][0]
        if not state:  # AdamW's loader expects a step
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        state["step"] += 1
        state["exp_avg"].lerp_(gradient, 1 - beta)
        direction = orthogonalised(gradient.lerp(state["exp_avg"], beta).flatten(1))
        rate = group["lr"] * _ADAMW_RMS * max(direction.shape) ** 0.5
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.add_(direction.reshape(weight.shape), alpha=-rate)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values moved close to 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    # bfloat16 is three times as fast on a CPU that has it, and far slower on one that does not.
    has_bfloat16 = matrix.is_cpu and torch.cpu.get_capabilities().get("avx512_bf16")
    x = (matrix / (matrix.norm() + 1e-7)).to(torch.bfloat16 if has_bfloat16 else torch.float32)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
